"""Everything that a rank needs to know. It is settled once, before launch, and is the same for every backend."""

import json
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from parity.storage import atomically
from parity.workloads.interface import Workload
from parity.workloads.recipe import Prepared, Recipe
from parity.workloads.settling import instantiate

DDP_SETTINGS: dict[str, Any] = {
    # This also stops DDP from rebuilding its buckets after the first step, which on three or more ranks changes the
    # order of sums, and so would part a resumed run from the uninterrupted one.
    "find_unused_parameters": True,
    "bucket_cap_mb": 25,
    "gradient_as_bucket_view": False,
    "broadcast_buffers": False,
}
SAVING = ("save_steps", "max_checkpoints", "loss_steps", "tensorboard")
"""The settings that a resumed run keeps unless it is told otherwise."""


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
