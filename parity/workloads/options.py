"""The recipe options as users give them. `None` leaves the choice to the preset."""

import math
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal, get_args

from parity.errors import UsageError

Workload = Literal["mrpc", "polarity", "kgt5"]
WORKLOADS: tuple[Workload, ...] = get_args(Workload)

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


@dataclass(frozen=True)
class RecipeOptions:
    """What to train. Options that you leave out come from the preset."""

    preset: Literal["quick", "full", "offline"] | None = None
    """quick (default): a small model on the real data. full: the original recipe. offline: all generated here."""
    devices: int | None = None
    """Ranks on each machine. Default: 1."""
    accelerator: Literal["auto", "cpu", "cuda", "gpu"] | None = None
    """Default: auto, which is CUDA where there is a GPU."""
    threads: int | None = None
    """CPU threads for each rank. Default: the cores divided by the ranks, and 1 for the offline preset."""
    data: Path | None = None
    """A folder or file with the data. Default: the public source, fetched once."""
    model: str | None = None
    """A Hub name or a local folder to start from."""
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
    """For kgt5, adam is AdamW with eps 1e-6 and no weight decay."""
    fused: bool = False
    """Use torch's fused Adam kernel."""
    accumulate: int | None = None
    """Batches in each update."""
    clip: float | None = None
    """Clip gradients to this norm."""
    precision: Literal["fp32", "bf16", "fp16"] | None = None
    """bf16 and fp16 are mixed precision. fp16 needs CUDA."""
    padding: Literal["max", "longest"] | None = None
    """Pad to the length limit, or to the longest example in the batch."""
    num_workers: int | None = None
    """Loader processes for each rank."""
    eval_limit: int | None = None
    """Evaluate only the first N validation examples."""
    dataset: str | None = None
    """kgt5: codex-s, codex-m, codex-l, or the name of a folder under data/."""
    model_size: Literal["small", "base", "large", "3b", "11b"] | None = None
    """kgt5: train a T5 of this size from random weights."""
    mrr: bool = False
    """kgt5: also rank every entity, for filtered MRR and hits@1/3/10."""

    def named(self) -> dict[str, object]:
        """The options that the user gave."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None and value is not False}

    def words(self) -> list[str]:
        """These options as command-line words."""
        return [flag(name) if value is True else f"{flag(name)}={value}" for name, value in self.named().items()]

    def check(self, workload: str) -> None:
        named, problems = self.named(), []
        for name, (low, high) in _RANGES.items():
            if name in named and not low <= getattr(self, name) <= high:
                problems.append(f"{flag(name)} must be from {low} to {high:,}, not {named[name]}")
        for name in ("learning_rate", "clip"):
            if name in named and not 0 < getattr(self, name) < math.inf:
                problems.append(f"{flag(name)} must be a number above 0, not {named[name]}")
        if workload != "kgt5":
            problems += [f"{flag(name)} is only for kgt5" for name in ("dataset", "model_size", "mrr") if name in named]
        if self.model is not None and self.model_size:
            problems.append("--model and --model-size both choose the model; give one")
        if self.model is not None and not self.model.strip():
            problems.append("--model is empty")
        if problems:
            raise UsageError("; ".join(problems) + ".")
