"""The device that the model is on, and what differs between kinds of device."""

from __future__ import annotations

import contextlib
import functools
import platform
import subprocess
import sys
from typing import Any

import torch


def _module(kind: str) -> Any:
    """Such as torch.cuda. torch.accelerator knows nothing of random states, and older releases lack it."""
    return vars(torch).get(kind)


def _built_for() -> str:
    # Before torch 2.8 there is no asking, or asking starts the driver, after which the script could not fork.
    asks = hasattr(_module("accelerator"), "device_index")
    return getattr(torch.accelerator.current_accelerator(), "type", "") if asks else "cuda"


@functools.cache
def _type(device: torch.device) -> str:
    """Every hook asks, and torch formats it anew each time."""
    return device.type


class Placement:
    """Frameworks start CUDA for a run on the CPU too, and a script need not make its GPU the current one."""

    device: torch.device | None = None
    _built_for = ""

    def note(self, tensors: list[torch.Tensor]) -> None:
        if self.device is None or self.device.type == "cpu":
            placed = sorted((tensor.device for tensor in tensors if not tensor.is_meta), key=lambda d: d.type == "cpu")
            self.device = placed[0] if placed else self.device

    @property
    def kind(self) -> str | None:
        return _type(self.device) if self.device else None

    @property
    def accelerated(self) -> bool:
        return self.kind not in (None, "cpu")

    def accelerator(self) -> str | None:
        """The model's kind of device, or else one that the script has started."""
        if self.accelerated:
            return self.kind
        if self.device is None:  # Every hook asks, so once there is a model the answer is kept.
            self._built_for = _built_for()
        return self._built_for if getattr(_module(self._built_for), "is_initialized", bool)() else None

    def _streams(self) -> tuple[Any, dict[str, torch.device]]:
        """The model's own device has the plain name, so that it is the same on each rank."""
        kind = self.accelerator()
        if not (kind and hasattr(module := _module(kind), "get_rng_state")):
            return None, {}
        own = (self.device.index or 0) if self.device and self.accelerated else module.current_device()
        indices = range(module.device_count())
        return module, {kind if index == own else f"{kind}:{index}": torch.device(kind, index) for index in indices}

    def random_states(self) -> dict[str, torch.Tensor]:
        """Of each of the accelerator's global streams, if one is in use."""
        module, streams = self._streams()
        return {name: module.get_rng_state(device) for name, device in streams.items()}

    def set_random_states(self, states: dict[str, Any]) -> None:
        """Only those that differ: after any write to its generator, cuDNN draws a new seed for an RNN's dropout."""
        module, streams = self._streams()
        for name, device in streams.items():
            if name in states and not torch.equal(states[name], module.get_rng_state(device)):
                module.set_rng_state(states[name], device)

    def seed(self, seed: int) -> None:
        if module := self._streams()[0]:
            (getattr(module, "manual_seed_all", None) or module.manual_seed)(seed)

    def gpu(self) -> str | None:
        if not (self.kind and self.accelerated):
            return None
        module = _module(self.kind)
        return module.get_device_name(self.device) if hasattr(module, "get_device_name") else self.kind


PLACEMENT = Placement()


def capturing() -> bool:
    """While a CUDA graph is captured, reading any value is an error."""
    kind = PLACEMENT.accelerator()
    return bool(kind and getattr(_module(kind), "is_current_stream_capturing", bool)())


def wait_for(device: torch.device) -> None:
    module = _module(device.type)
    # Apple's takes no argument.
    module.synchronize(device) if module.device_count() > 1 else module.synchronize()


def peak_memory(device: torch.device) -> int | None:
    ask = getattr(_module(device.type), "max_memory_allocated", None)
    return ask(device) if ask else None


def _can_make(**options: Any) -> bool:
    try:
        with torch._C.DisableTorchFunction():
            torch.empty(1, **options)
    except (TypeError, RuntimeError):
        return False
    return True


@functools.cache
def pins_memory() -> bool:
    """A GPU makes the host wait for a copy to any other memory."""
    return _can_make(device="cpu", pin_memory=True)


@functools.cache
def has_float64(device: torch.device) -> bool:
    """Apple's GPUs and some of Intel's have none."""
    return device.type == "cpu" or _can_make(device=device, dtype=torch.float64)


def where_it_widens(tensor: torch.Tensor) -> torch.Tensor:
    """For our own arithmetic in float64."""
    return tensor if has_float64(tensor.device) else tensor.cpu()


def tf32() -> list[str]:
    """The kinds of operation that may use it. The old switches raise once the new ones have been set."""
    backends: Any = torch.backends
    cudnn = backends.cudnn
    if not hasattr(backends, "fp32_precision"):
        old = {"matmul": backends.cuda.matmul.allow_tf32, "conv": cudnn.allow_tf32, "rnn": cudnn.allow_tf32}
        return [name for name, allowed in old.items() if allowed]
    new = {"matmul": backends.cuda.matmul, "conv": cudnn.conv, "rnn": cudnn.rnn}
    return [name for name, switch in new.items() if switch.fp32_precision == "tf32"]


def describe_tf32() -> str:
    """RNNs are named only where they part from convolutions, as stored traces have it."""
    kinds = tf32()
    words = [kind for kind in kinds if kind != "rnn" or "conv" not in kinds]
    return (" and ".join(words) or "off") + (", not rnn" if "conv" in kinds and "rnn" not in kinds else "")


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
