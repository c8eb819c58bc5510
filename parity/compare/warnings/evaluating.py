"""Warnings about how a model is evaluated."""

from parity.compare.evidence import Evidence, Who
from parity.compare.runs import Run
from parity.compare.warnings.watch import Watch, at
from parity.console import plural
from parity.trace.schema import EvaluatedSet


class Padded(Evidence):
    cause = "evaluation-repeats"
    of: EvaluatedSet

    def sentence(self, a: Who, b: Who) -> str:
        sampler = "prepared sampler" if self.of.by_accelerate else "DistributedSampler"
        return (
            f"To give each rank as many, the {sampler} of the loader{at(self.of.where)} repeats "
            f"{self.of.padded:,} of its {self.of.of:,} examples. Unless the script drops them, they count twice."
        )


class InTrainMode(Evidence):
    cause = "evaluates-in-train-mode"
    of: EvaluatedSet

    def sentence(self, a: Who, b: Who) -> str:
        counts = {"dropout is on": self.of.with_dropout, "batch norm's statistics learn": self.of.with_statistics}
        what = " and ".join(text for text, count in counts.items() if count)
        return f"In {plural(max(counts.values()), 'evaluated batch')} of the loader{at(self.of.where)}, {what}."


def _sets(run: Run) -> list[EvaluatedSet]:
    return [each for end in run.ends for each in end.detail.evaluated]


class PaddedWatch(Watch):
    def at_end(self, run: Run) -> Evidence | None:
        return next((Padded(each, side=run.who) for each in _sets(run) if each.padded), None)


class TrainModeWatch(Watch):
    def at_end(self, run: Run) -> Evidence | None:
        # One batch may only be a look at the shapes.
        found = (each for each in _sets(run) if max(each.with_dropout, each.with_statistics) > 1)
        return next((InTrainMode(each, side=run.who) for each in found), None)
