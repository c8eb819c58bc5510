"""Reads one run by itself: its warnings, and whether it can serve as a record of training."""

from dataclasses import dataclass

from parity.compare.evidence import Evidence
from parity.compare.runs import Run
from parity.compare.warnings import AT_THE_END, AT_UPDATES, Watch
from parity.console import plural
from parity.trace.reader import Trace


class Health:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._watching: list[Watch] = [watch() for watch in AT_UPDATES]
        self._found: list[Evidence] = []

    def _placed(self, seen: Evidence) -> Evidence:
        return seen.but(update=seen.update or self.run.updates, ranks=[seen.rank], sides=(self.run.who, self.run.who))

    def watch(self) -> None:
        """Call at each update. A watch that has warned is done."""
        for watch in list(self._watching) if self.run.active else ():
            if seen := watch.at_update(self.run):
                self._found.append(self._placed(seen))
                self._watching.remove(watch)

    def warnings(self) -> list[Evidence]:
        """Call once the run has been read to its end."""
        run = self.run
        checks = [*(watch.at_end for watch in self._watching), *AT_THE_END] if run.updates else []
        warnings = self._found + [self._placed(seen) for check in checks if (seen := check(run))]
        # What was taken for the weights may be each rank's own shard of them.
        explained = ["ranks-drift"] if run.blind_spots() else []
        if any(each.cause == "ranks-see-same-examples" for each in warnings):
            explained.append("examples-never-seen")
        return [each for each in warnings if each.cause not in explained]


@dataclass(frozen=True)
class Inspection:
    run: Run
    warnings: list[Evidence]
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
