"""The device that the model is on, and what differs between kinds of device."""

from __future__ import annotations

import contextlib
import platform
import subprocess
import sys
from typing import Any

import torch


class Placement:
    """Frameworks start CUDA for a run on the CPU too, and a script need not make its GPU the current one."""

    device: torch.device | None = None

    def note(self, tensors: list[torch.Tensor]) -> None:
        if self.device is None or self.device.type == "cpu":
            placed = sorted((tensor.device for tensor in tensors if not tensor.is_meta), key=lambda d: d.type == "cpu")
            self.device = placed[0] if placed else self.device

    @property
    def kind(self) -> str | None:
        return self.device.type if self.device else None

    def streams(self) -> dict[str, torch.Generator]:
        """The accelerator's global random stream, by name, if one is in use."""
        if self.kind == "mps":
            return {"mps": torch.mps._get_default_mps_generator()}
        if not torch.cuda.is_initialized():
            return {}
        index = self.device.index if self.device and self.kind == "cuda" else torch.cuda.current_device()
        return {"cuda": torch.cuda.default_generators[index]}

    def gpu(self) -> str | None:
        return torch.cuda.get_device_name(self.device) if self.kind == "cuda" else "mps" if self.kind == "mps" else None


PLACEMENT = Placement()


def capturing() -> bool:
    """While a CUDA graph is captured, reading any value is an error."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def tf32() -> list[str]:
    """The kinds of operation that may use it. The old switches raise once the new ones have been set."""
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):
        old = {"matmul": backends.cuda.matmul.allow_tf32, "conv": backends.cudnn.allow_tf32}
        return [name for name, allowed in old.items() if allowed]
    new = {"matmul": backends.cuda.matmul.fp32_precision, "conv": backends.cudnn.conv.fp32_precision}
    return [name for name, precision in new.items() if precision == "tf32"]


def matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # torch will not answer once its old and new switches have both been used.
        return "mixed"


def cpu() -> str:
    name = platform.machine()
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        name = cpu_name(file.read(1 << 16)) or name
    if sys.platform == "darwin":
        name = subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def cpu_name(info: str) -> str:
    """ARM processors have only numbers for their maker and part."""
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in info.splitlines()[::-1])}
    return facts.get("model name") or " ".join(
        f"{key} {facts[key]}" for key in ("CPU implementer", "CPU part") if key in facts
    )
