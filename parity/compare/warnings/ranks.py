"""Warnings about how ranks work together."""

from parity.compare.evidence import Evidence, Who
from parity.compare.runs import Run
from parity.compare.warnings.watch import Watch, identity
from parity.trace.schema import Micro


class Drift(Evidence):
    cause = "ranks-drift"
    first: int

    def sentence(self, a: Who, b: Who) -> str:
        return f"The weights of rank {self.rank} have drifted from those of rank {self.first}."


class SameExamples(Evidence):
    cause = "ranks-see-same-examples"

    def sentence(self, a: Who, b: Who) -> str:
        return "The ranks train on the same examples, so the extra ones add nothing."


class DriftWatch(Watch):
    def at_update(self, run: Run) -> Evidence | None:
        if not (odd := run.odd_rank([rank.update.weights for rank in run.active])):
            return None
        rank, first = odd
        return Drift(first.number, side=first.who, update=first.updates, rank=rank.number)


def _same_examples(a: Micro, b: Micro) -> bool:
    """Equal indices are not enough, as each rank may hold its own shard. The last field is usually the label."""
    mine, theirs = (micro.batch_fields() or micro.input_fields() for micro in (a, b))
    return bool(mine) and (mine == theirs or (identity(a) == identity(b) and mine[-1:] == theirs[-1:]))


class SameExamplesWatch(Watch):
    shared = 0

    def at_update(self, run: Run) -> None:
        openers = [micro for rank in run.active[:2] for micro in rank.update.micro[:1]]
        if "tensor parallel" in run.setup:  # Some ranks then share each batch, and that is no fault.
            return
        if len(openers) == 2 and _same_examples(*openers):
            self.shared += 1

    def at_end(self, run: Run) -> Evidence | None:
        return SameExamples(side=run.who, update=1, rank=1) if self.shared > run.updates / 2 else None
