"""Everything that a rank needs to know. It is settled once, before launch, and is the same for every backend."""

import json
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from parity.console import plural
from parity.errors import UsageError
from parity.storage import atomically
from parity.workloads.interface import Prepared, Recipe, Workload
from parity.workloads.options import flag, instantiate

DDP_SETTINGS: dict[str, Any] = {
    # This also stops DDP from rebuilding its buckets after the first step, which on three or more ranks changes the
    # order of sums, and so would part a resumed run from the uninterrupted one.
    "find_unused_parameters": True,
    "bucket_cap_mb": 25,
    "gradient_as_bucket_view": False,
    "broadcast_buffers": False,  # Or batch statistics would depend on which forward passes go through DDP.
}
SAVING = ("save_steps", "max_checkpoints", "loss_steps", "tensorboard")
"""The settings that a resumed run keeps unless it is told otherwise."""


@dataclass(frozen=True)
class SavingOptions:
    """Checkpoints and logs."""

    save_steps: int | None = None
    """Save a checkpoint every N updates. Default: only at the end, and for kgt5 every 5000."""
    max_checkpoints: int | None = None
    """Keep the newest K checkpoints. Default: 5."""
    save_prefix: str | None = None
    """Keep checkpoints under models/PREFIX instead of the run folder."""
    resume: Path | None = None
    """Continue this run folder from its newest whole checkpoint, bit for bit."""
    load_checkpoint: Path | None = None
    """Take weights, optimizer and step count from a checkpoint or a KGT5 .pt file, on any number of ranks."""
    loss_steps: int | None = None
    """Print and log the mean loss every N updates. Default: 500 for kgt5, else 50."""
    tensorboard: bool = False
    """Log to TensorBoard as well as to CSV."""

    def check(self) -> None:
        problems = [
            f"{flag(name)} must be at least 1, not {value}"
            for name in ("save_steps", "max_checkpoints", "loss_steps")
            if (value := getattr(self, name)) is not None and value < 1
        ]
        if self.resume and self.load_checkpoint:
            problems.append("--resume and --load-checkpoint both say where to start; give one")
        if problems:
            raise UsageError("; ".join(problems) + ".")


@dataclass(frozen=True)
class Plan:
    reference: str
    """Where the workload is to be found."""
    recipe: Recipe
    prepared: Prepared
    out: str = ""
    checkpoints: str | None = None
    """Where checkpoints go, if any are kept."""
    save_steps: int | None = None
    max_checkpoints: int = 5
    loss_steps: int = 50
    tensorboard: bool = False
    export: bool = False
    start: str | None = None
    """The checkpoint to start from."""
    exact: bool = False
    """Whether `start` is resumed in full, or gives only weights, optimizer and step count."""
    fallback: str | None = None
    """Why the offline preset stands in for the default one."""
    notices: list[str] = field(default_factory=list)
    words: list[str] = field(default_factory=list)
    """The workload and its options as the user gave them, for reports."""

    @cached_property
    def workload(self) -> Workload:
        return instantiate(self.reference, self.recipe, self.prepared)

    @property
    def epoch_batches(self) -> int:
        """Batches in an epoch, on each rank."""
        return -(-self.prepared.train // (self.recipe.batch_size * self.recipe.ranks))

    @property
    def epoch_updates(self) -> int:
        return -(-self.epoch_batches // self.recipe.accumulate)

    @property
    def schedule_length(self) -> int:
        return self.epoch_updates * self.recipe.epochs

    @property
    def headline(self) -> str:
        recipe, prepared = self.recipe, self.prepared
        ranks = plural(recipe.ranks, f"{recipe.accelerator.upper()} rank")
        return (
            f"{recipe.workload}, {recipe.preset} preset, on {ranks}\n  model: {prepared.model}\n"
            f"  data:  {prepared.source} ({prepared.train:,} to train, {prepared.validation:,} to evaluate)"
        )

    def describe(self) -> dict[str, Any]:
        """What was trained on what, for results."""
        recipe = self.recipe
        return {
            "workload": recipe.workload,
            "preset": recipe.preset,
            "model": self.prepared.model,
            "data": self.prepared.source,
            "train_examples": self.prepared.train,
            "fallback": self.fallback,
            "accelerator": recipe.accelerator,
        }

    def dumps(self) -> str:
        return json.dumps(asdict(self) | {"recipe": self.recipe.values()}, indent=1)

    @classmethod
    def loads(cls, text: str) -> "Plan":
        values = json.loads(text)
        return cls(**values | {"recipe": Recipe.of(values["recipe"]), "prepared": Prepared(**values["prepared"])})

    def save(self) -> Path:
        path = Path(self.out, "plan.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomically(path) as scratch:
            scratch.write_text(self.dumps())
        return path
