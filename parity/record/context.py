"""Facts about the process: its place in the group, its packages, its hardware, and the user's line that is running."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import re
import sys
from typing import Any

import torch

from . import devices
from .imports import INSTALLED

_OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_STANDARD, _TORCH = os.path.dirname(os.__file__), os.path.dirname(torch.__file__) + os.sep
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
    # A cluster may have set RANK for Parity itself, and a script on one process is still rank 0.
    inherited = given == os.environ.get("PARITY_OUTER_RANK") and "TORCHELASTIC_RUN_ID" not in os.environ
    return int(given) if given.isdigit() and not inherited else 0


def frames() -> Any:
    frame: Any = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_ours(frame: Any) -> bool:
    return bool(frame.f_code.co_filename.startswith(_OURS))


def _cell(path: str) -> str | None:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    name = getattr(getattr(shell, "compile", None), "format_code_name", lambda path: None)(path)
    return f"cell {name[1]}" if name else None


@functools.lru_cache(maxsize=1024)
def _file(path: str) -> tuple[str, str]:
    """Whose it is, and its name without the folders above the working directory or the installed packages."""
    if cell := _cell(path):
        return "user", f"{cell}, line "
    if installed := INSTALLED.match(path):
        return "plumbing" if path.startswith((_OURS, _TORCH)) else "library", f"{installed[1]}:"
    if path.startswith((_OURS, _STANDARD, _TORCH, "<")):
        return "plumbing", ""
    inside = os.path.relpath(path)
    return "user", f"{os.path.basename(inside) if inside.startswith('..') else inside}:"


def is_a_users_file(path: str) -> bool:
    return _file(path)[0] == "user"


def is_the_users(frame: Any) -> bool:
    return is_a_users_file(frame.f_code.co_filename)


def file_of(path: str) -> str:
    """As it stands before a line's number."""
    return _file(path)[1]


def line_of(frame: Any) -> str | None:
    return frame and f"{_file(frame.f_code.co_filename)[1]}{frame.f_lineno}"


def where() -> str | None:
    """The innermost line of the user's own code."""
    return line_of(next(filter(is_the_users, frames()), None))


def caller() -> Any:
    """The innermost frame that is the user's or a library's: whoever has called torch."""
    return next((frame for frame in frames() if _file(frame.f_code.co_filename)[0] != "plumbing"), None)


def callers() -> list[torch.nn.Module]:
    """The modules whose methods are on the stack, outermost first."""
    methods = (frame for frame in frames() if frame.f_code.co_varnames[:1] == ("self",))
    selves = [frame.f_locals.get("self") for frame in methods]
    return [module for module in reversed(selves) if isinstance(module, torch.nn.Module)]


def _running_modules() -> set[str]:
    return {str(frame.f_globals.get("__name__")) for frame in frames()}


def in_a_loader() -> bool:
    return any(name.startswith("torch.utils.data") for name in _running_modules())


def path_of(target: Any) -> str | None:
    """The file that is being saved. Lightning saves to a buffer first, in a function that was given the path."""
    name = target if isinstance(target, (str, os.PathLike)) else getattr(target, "name", None)
    if isinstance(name, (str, os.PathLike)):
        return os.fspath(name)
    caller = next(frame for frame in frames() if not is_ours(frame))
    for argument in caller.f_code.co_varnames[: caller.f_code.co_argcount]:
        value = caller.f_locals.get(argument)
        if isinstance(value, (str, os.PathLike)) and re.search("path|file", argument):
            return os.fspath(value)
    return None


def shown(path: str | None) -> str:
    """A path without the folders above the script's own output or its working directory."""
    if path is None:
        return "a buffer in memory"
    path = os.path.abspath(path)
    for root in (os.environ.get("PARITY_OUT"), os.getcwd()):
        if root and path.startswith(root + os.sep):
            return path[len(root) + 1 :]
    return os.path.basename(path)


def framework() -> str:
    """Who is calling backward. Imports prove nothing, since transformers imports accelerate itself."""
    running = _running_modules()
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
        # Through __dict__, since a lazy module imports things when it is asked for an attribute that it lacks.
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


def describe() -> dict[str, Any]:
    cuda, world = devices.PLACEMENT.kind == "cuda", torch.distributed.get_world_size() if grouped() else 1
    return {
        "rank": rank(),
        "world": world,
        "framework": framework(),
        "digests": "xxh3",
        "setup": {
            "backend": str(torch.distributed.get_backend()) if world > 1 else None,
            "threads": torch.get_num_threads(),
            "cpu": devices.cpu(),
            "gpu": devices.PLACEMENT.gpu(),
            "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
            "cudnn benchmark": cuda and torch.backends.cudnn.benchmark,
            "matmul precision": devices.matmul_precision(),
            **({"TF32": devices.describe_tf32()} if cuda else {}),
        },
    }
