"""Turns a workload and its options into commands, and facts for reports. The tool meets workloads only here."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from parity.launch.nodes import Peers
from parity.launch.process import Command
from parity.launch.sides import Side
from parity.report.result import WorkloadFacts
from parity.storage import new_run_folder, refuse_used
from parity.trace.secrets import redacted
from parity.training.plan import Plan, SavingOptions
from parity.training.planning import make_plan, same_plan
from parity.training.progress import Progress, RunPosition
from parity.training.ranks import ranks_command
from parity.workloads.options import Named, RecipeOptions, cores, find_workload, flag, parse_with_workload
from parity.workloads.registry import BUILT_IN, CHOICES, is_reference, load
from parity.workloads.text.sources import local_option

__all__ = [
    "BACKENDS",
    "BUILT_IN",
    "CHOICES",
    "Named",
    "RecipeOptions",
    "SavingOptions",
    "Training",
    "find_workload",
    "flag",
    "is_reference",
    "parse_with_workload",
    "standalone_side",
    "standalone_words",
]

BACKENDS = ("lightning", "accelerate")
_PACKAGES = {"lightning": "lightning_impl", "accelerate": "accelerate_impl", "bare": "parity.bare_ddp"}
_BYTES_FOR_A_SMALL_RANK = 2 << 30


@dataclass(frozen=True)
class Training:
    """A workload whose options are settled, and whose data is prepared."""

    _plan: Plan

    @classmethod
    def prepare(cls, workload: str, options: RecipeOptions, fall_back: bool = True) -> "Training":
        return cls(make_plan(workload, options, fall_back=fall_back))

    @classmethod
    def agree(
        cls, peers: Peers, workload: str, options: RecipeOptions, saving: SavingOptions, out: Path | None
    ) -> tuple["Training", Path]:
        """The same on every machine, with the run folder that the first has claimed."""

        def settle() -> Plan:
            refuse_used(out)
            plan = make_plan(workload, options, saving, peers.count)
            folder = str(new_run_folder(out, "run"))
            return replace(plan, out=folder, checkpoints=folder if saving.save_steps else None, export=True)

        plan = same_plan(peers, settle, workload, options)
        return cls(plan), Path(plan.out)

    @property
    def facts(self) -> WorkloadFacts:
        return WorkloadFacts(**self._plan.describe())

    @property
    def headline(self) -> str:
        return self._plan.headline

    @property
    def notes(self) -> list[str]:
        """What a result must say of how the recipe came about."""
        if failure := self._plan.fallback:
            return [f"This is the offline preset, since Parity {failure}. Give {local_option(failure)}."]
        return []

    @property
    def devices(self) -> int:
        return self._plan.recipe.devices

    @property
    def updates(self) -> int | None:
        """Unknown for a run that starts from a checkpoint."""
        return None if self._plan.start else Progress(self._plan, RunPosition()).last_update

    @property
    def examples_per_update(self) -> float:
        plan = self._plan
        return plan.recipe.batch_size * self.devices * plan.epoch_batches / plan.epoch_updates

    def side(self, backend: str, peers: Peers | None = None) -> Side:
        plan, package = self._plan, _PACKAGES[backend]

        def command(work: Path) -> Command:
            checkpoints = str(work / "checkpoints") if plan.checkpoints else None
            return ranks_command(package, replace(plan, out=str(work), checkpoints=checkpoints), peers)

        return Side(backend, redacted(["python", "-m", package, *plan.words]), command)

    def _copies_fit(self, copies: int) -> bool:
        """Whether so many runs surely fit in main memory at once. Only a small model's needs are known."""
        needed = copies * self.devices * _BYTES_FOR_A_SMALL_RANK
        return self._plan.prepared.small and psutil.virtual_memory().available > needed

    def two_fit_together(self) -> bool:
        """Whether two backends may run at once. It changes no bit, only the time."""
        recipe = self._plan.recipe
        if recipe.ranks > recipe.devices or recipe.accelerator != "cpu":  # Both sides get the very same GPUs.
            return False
        # Ranks of one thread share cores well, and fill each other's waits. A thread pool that shares cores spins.
        spare_cores = recipe.threads == 1 or 2 * recipe.devices * recipe.threads <= cores()
        return spare_cores and self._copies_fit(2)

    def can_take_turns(self, copies: int) -> bool:
        """Not with loader workers, which would get ahead during the other sides' turns."""
        recipe = self._plan.recipe
        return recipe.accelerator == "cpu" and not recipe.num_workers and self._copies_fit(copies)


def standalone_words(backend: str, workload: str, options: RecipeOptions) -> list[str]:
    """Through the backend's own launcher, which prepares the data with whatever packages it finds."""
    return ["-m", _PACKAGES[backend], workload, *options.words()]


def standalone_side(backend: str, workload: str, options: RecipeOptions) -> Side:
    """With its preset named, so that it never falls back."""
    start = standalone_words(
        backend, workload, replace(options, preset=options.preset or next(iter(load(workload).presets)))
    )
    return Side(
        backend,
        redacted(["python", *start]),
        lambda work: Command([sys.executable, *start, f"--out={work / 'run'}", "--timeout=1e9"]),
    )
