"""Faults that one run shows by itself. Each has a `Watch`, listed here."""

from dataclasses import dataclass

from parity.compare.evidence import Evidence, Found
from parity.compare.runs import Run
from parity.compare.warnings.coverage import NeverSeen, NeverSeenWatch, RepeatWatch
from parity.compare.warnings.evaluating import PaddedWatch, TrainModeWatch
from parity.compare.warnings.loading import NotLoadedWatch
from parity.compare.warnings.noise import SameNoiseWatch
from parity.compare.warnings.order import SameOrderWatch
from parity.compare.warnings.ranks import Drift, DriftWatch, SameExamples, SameExamplesWatch
from parity.compare.warnings.training import DropoutWatch, StillWeightsWatch
from parity.compare.warnings.watch import Watch
from parity.console import plural
from parity.trace.reader import Trace

WATCHES = (
    DriftWatch,
    DropoutWatch,
    SameOrderWatch,
    SameExamplesWatch,
    StillWeightsWatch,
    NeverSeenWatch,
    RepeatWatch,
    PaddedWatch,
    TrainModeWatch,
    SameNoiseWatch,
    NotLoadedWatch,
)


class Health:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._watching: list[Watch] = [watch() for watch in WATCHES]
        self._found: list[Evidence] = []

    def watch(self) -> None:
        """Call at each update. A watch that has warned is done."""
        if not self.run.active:
            return
        if self.run.active[0].trainings[-1] == self.run.active[0].updates > 1:
            self._watching = [watch.for_the_next_training() for watch in self._watching]
        for watch in list(self._watching):
            if evidence := watch.at_update(self.run):
                self._found.append(evidence)
                self._watching.remove(watch)

    def warnings(self) -> list[Found]:
        """Call once the run has been read to its end."""
        run = self.run
        last = [watch.at_end(run) for watch in self._watching] if run.updates else []
        found = [each for each in (*self._found, *last) if each]
        if run.blind_spots():  # What was taken for the weights may be each rank's own shard of them.
            found = [each for each in found if not isinstance(each, Drift)]
        if any(isinstance(each, SameExamples) for each in found):  # That is why some are never seen.
            found = [each for each in found if not isinstance(each, NeverSeen)]
        return [Found(each, (run.who, run.who), each.update or run.updates, each.rank, [each.rank]) for each in found]


@dataclass(frozen=True)
class Inspection:
    run: Run
    warnings: list[Found]
    problem: str | None
    """Why it cannot serve as a record of training."""


def inspect(trace: Trace, label: str | None = None) -> Inspection:
    """One run, read to its end."""
    run = Run(trace, label)
    health = Health(run)
    while run.advance():
        health.watch()
    problem = run.problem()
    predicts = trace.manifest.inference and run.early_evaluations
    if not problem and not run.trained and not predicts:
        problem = f"did not train: no weight changed in {plural(run.updates, 'update')}"
    if not problem and run.not_finite:
        problem = f"reached NaN or infinity at update {run.not_finite}"
    return Inspection(run, health.warnings(), problem and run.tell(problem))
