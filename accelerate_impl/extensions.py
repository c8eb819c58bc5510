"""What the loop plugs into Accelerate: loaders for `prepare` to shard, a checkpoint format and a tracker."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.tracking import GeneralTracker, on_main_process
from accelerate.utils import gather_object
from torch.utils.data import DataLoader, Sampler

from parity.training.plan import Plan
from parity.training.state import RankState, StartState, save
from parity.workloads.interface import Recipe
from parity.workloads.run_contract import Examples, epoch_order


class EpochOrder(Sampler[int]):
    """The whole data set's order. A DistributedSampler would be sharded a second time by `prepare`."""

    def __init__(self, recipe: Recipe, examples: Examples) -> None:
        self.recipe, self.examples = recipe, examples

    def set_epoch(self, epoch: int) -> None:
        self.examples.epoch = epoch

    def __len__(self) -> int:
        return len(self.examples)

    def __iter__(self) -> Iterator[int]:
        return iter(epoch_order(self.recipe, self.examples))


def make_loader(recipe: Recipe, examples: Examples, order: EpochOrder | None = None) -> DataLoader:
    return DataLoader(
        examples,
        recipe.batch_size,
        sampler=order,
        collate_fn=examples.collate,
        num_workers=recipe.num_workers,
        generator=torch.Generator(),  # Or each iter() would draw from the stream that dropout uses.
    )


class PortableAccelerator(Accelerator):
    """Parity's checkpoint format, behind `save_state` and `load_state`.

    A subclass, since the hooks of `save_state` cannot keep it from pickling the optimizer beside our files.
    """

    def __init__(self, plan: Plan, start: StartState, **settings: Any) -> None:
        super().__init__(**settings)
        self._plan, self._start = plan, start

    def keep(self, network: torch.nn.Module, optimizer: Any) -> None:
        """Says what to save and load. Call it after `prepare`."""
        self._network, self._optimizer = network, optimizer.optimizer

    def save_state(self) -> None:
        ranks = gather_object([RankState.capture(self._network)])
        if self.is_main_process:
            scaler = self.scaler.state_dict() if self.scaler else None
            save(self._plan, self._start.position, self._network.state_dict(), self._optimizer, scaler, ranks)

    def load_state(self) -> None:
        """For a new run, this only seeds the rank."""
        start = self._start
        if weights := start.take_weights():
            self._network.load_state_dict(weights, strict=False)
        start.restore_optimizer(self._optimizer)
        if self.scaler and start.scaler:
            self.scaler.load_state_dict(start.scaler)
        start.restore_rank(self.process_index, self._network)


class CsvTracker(GeneralTracker):
    """Accelerate ships no tracker that writes CSV."""

    name = "csv"
    requires_logging_directory = False

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.path = folder / "metrics.csv"
        self.columns: list[str] = []
        self.rows: list[dict[str, Any]] = []

    @property
    def tracker(self) -> Path:
        return self.path

    @on_main_process
    def log(self, values: dict[str, float], step: int | None = None, **_: Any) -> None:
        self.rows.append({"step": step, **values})
        new = [name for name in self.rows[-1] if name not in self.columns]
        self.columns += new
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("w" if new else "a", newline="") as file:
            writer = csv.DictWriter(file, self.columns)
            if new:
                writer.writeheader()
            writer.writerows(self.rows if new else self.rows[-1:])
