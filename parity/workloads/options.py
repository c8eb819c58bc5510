"""The recipe options as users give them. `None` leaves the choice to the preset."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

import tyro

from parity.errors import UsageError

_RANGES = {
    "devices": (1, 256),
    "threads": (1, 1024),
    "seed": (0, 2**31 - 1),
    "epochs": (1, 100_000),
    "max_steps": (1, 10**12),
    "batch_size": (1, 65_536),
    "warmup_steps": (0, 10**12),
    "accumulate": (1, 65_536),
    "num_workers": (0, 256),
    "eval_limit": (1, 10**12),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _words(name: str, value: object) -> list[str]:
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    return [flag(name), *map(str, value)] if isinstance(value, tuple | list) else [f"{flag(name)}={value}"]


@dataclass(frozen=True)
class RecipeOptions:
    """What to train. Options that you leave out come from the preset."""

    preset: str | None = None
    """One of the workload's. Built in: quick (default), full (the original recipe) and offline (all generated)."""
    devices: int | None = None
    """Ranks on each machine. Default: 1."""
    accelerator: Literal["auto", "cpu", "cuda", "gpu"] | None = None
    """Default: auto, which is CUDA where there is a GPU."""
    threads: int | None = None
    """CPU threads for each rank. Default: the cores divided by the ranks, and 1 for the offline preset."""
    seed: int | None = None
    """Seeds the weights, the order of examples and dropout."""
    epochs: int | None = None
    """Passes over the training data."""
    max_steps: int | None = None
    """Stop after this many updates. The schedule keeps its whole length."""
    batch_size: int | None = None
    """Examples in a batch, for one device."""
    learning_rate: float | None = None
    """Used as it is, on any number of ranks."""
    warmup_steps: int | None = None
    """Updates over which the learning rate rises from zero."""
    optimizer: Literal["adamw", "adam", "adafactor"] | None = None
    """With its defaults, unless the workload builds it otherwise."""
    fused: bool = False
    """Use torch's fused Adam kernel."""
    accumulate: int | None = None
    """Batches in each update."""
    clip: float | None = None
    """Clip gradients to this norm."""
    precision: Literal["fp32", "bf16", "fp16"] | None = None
    """bf16 and fp16 are mixed precision. fp16 needs CUDA."""
    num_workers: int | None = None
    """Loader processes for each rank."""
    eval_limit: int | None = None
    """Evaluate only the first N validation examples."""
    own: tyro.conf.Suppress[dict[str, Any]] = field(default_factory=dict)
    """Those of the workload's own options that the user gave."""

    def named(self) -> dict[str, Any]:
        """The options that the user gave."""
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "own"}
        return {name: value for name, value in values.items() if value is not None and value is not False} | self.own

    def with_values(self, **values: Any) -> "RecipeOptions":
        common = {each.name for each in fields(self)} & values.keys()
        own = self.own | {name: value for name, value in values.items() if name not in common}
        return replace(self, **{name: values[name] for name in common}, own=own)

    def words(self) -> list[str]:
        """These options as command-line words."""
        return [word for name, value in self.named().items() for word in _words(name, value)]

    def check(self) -> None:
        named, problems = self.named(), []
        for name, (low, high) in _RANGES.items():
            if name in named and not low <= getattr(self, name) <= high:
                problems.append(f"{flag(name)} must be from {low} to {high:,}, not {named[name]}")
        for name in ("learning_rate", "clip"):
            if name in named and not 0 < getattr(self, name) < math.inf:
                problems.append(f"{flag(name)} must be a number above 0, not {named[name]}")
        if problems:
            raise UsageError("; ".join(problems) + ".")
