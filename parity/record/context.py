"""Facts about the process: its place in the group, its packages, its hardware, and the user's line that is running."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import sys
from typing import Any

import torch

_OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_STANDARD = os.path.dirname(os.__file__)
_FRAMEWORKS = {
    "lightning": ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop"),
    "trainer": ("transformers.trainer",),
    "fabric": ("lightning.fabric.wrappers", "lightning_fabric.wrappers", "lightning.fabric.fabric"),
    "accelerate": ("accelerate.accelerator",),
}


def grouped() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def rank() -> int:
    if grouped():
        return torch.distributed.get_rank()
    given = os.environ.get("RANK", "")
    return int(given) if given.isdigit() else 0


def _frames() -> Any:
    frame: Any = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def where() -> str | None:
    """The innermost line of the user's own code, without the folders above their working directory."""
    for frame in _frames():
        path = frame.f_code.co_filename
        if not path.startswith((_OURS, _STANDARD, "<")) and "-packages" not in path and "/environments/" not in path:
            inside = os.path.relpath(path)
            return f"{os.path.basename(path) if inside.startswith('..') else inside}:{frame.f_lineno}"
    return None


def callers() -> list[torch.nn.Module]:
    """The modules whose methods are on the stack, outermost first."""
    methods = (frame for frame in _frames() if frame.f_code.co_varnames[:1] == ("self",))
    selves = [frame.f_locals.get("self") for frame in methods]
    return [module for module in reversed(selves) if isinstance(module, torch.nn.Module)]


def framework() -> str:
    """Who is calling backward. Imports prove nothing, since transformers imports accelerate itself."""
    running = {frame.f_globals.get("__name__") for frame in _frames()}
    return next((name for name, modules in _FRAMEWORKS.items() if running.intersection(modules)), "torch")


def _top_level_names(info: str) -> list[str]:
    with contextlib.suppress(OSError), open(os.path.join(info, "top_level.txt")) as file:
        return file.read().split()
    with contextlib.suppress(OSError), open(os.path.join(info, "RECORD")) as file:
        return [line.split("/")[0] for line in file if line.partition("/")[2].startswith("__init__.py,")]
    return []


def versions() -> dict[str, str]:
    """Each imported package's version, from the metadata beside the files that were really imported."""
    imported: dict[str, set[str]] = {}
    for name, module in list(sys.modules.items()):
        path = getattr(module, "__dict__", {}).get("__file__") if "." not in name else None
        if isinstance(path, str) and not name.startswith("_") and name != "xxhash":
            folder = os.path.dirname(path)
            imported.setdefault(os.path.dirname(folder) if "__init__" in path else folder, set()).add(name)
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for folder, names in imported.items():
        for entry in os.listdir(folder) if os.path.isdir(folder) else ():
            project, _, version = entry.removesuffix(".dist-info").partition("-")
            if entry.endswith(".dist-info") and (
                project.lower() in names or names.intersection(_top_level_names(os.path.join(folder, entry)))
            ):
                found.setdefault(re.sub(r"[_.]+", "-", project).lower(), version)
    return dict(sorted(found.items()))


def _cpu() -> str:
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        name = next((line.split(":")[1].strip() for line in file if line.startswith("model name")), name)
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # torch will not answer once its old and new switches have both been used.
        return "mixed"


def describe() -> dict[str, Any]:
    cuda, world = torch.cuda.is_initialized(), torch.distributed.get_world_size() if grouped() else 1
    return {
        "rank": rank(),
        "world": world,
        "framework": framework(),
        "setup": {
            "backend": str(torch.distributed.get_backend()) if world > 1 else None,
            "threads": torch.get_num_threads(),
            "cpu": _cpu(),
            "gpu": torch.cuda.get_device_name() if cuda else None,
            "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
            "cudnn benchmark": cuda and torch.backends.cudnn.benchmark,
            "matmul precision": _matmul_precision(),
        },
    }
