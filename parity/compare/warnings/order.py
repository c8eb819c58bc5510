"""Warnings about the order of examples."""

from parity.compare.evidence import Evidence, Who
from parity.compare.runs import Run
from parity.compare.warnings.watch import Watch, identity

_OPENING = 8
"""Batches that must come round again in order before an epoch counts as a repeat."""


class SameOrder(Evidence):
    cause = "same-order-each-epoch"

    def sentence(self, a: Who, b: Who) -> str:
        return "The second epoch visits the examples in the same order as the first."


class SameOrderWatch(Watch):
    def __init__(self) -> None:
        self.opening: list[object] = []
        self.previous: object = None
        self.seen = self.matched = self.period = self.repeat_at = 0

    def for_the_next_training(self) -> Watch:
        return SameOrderWatch()

    def at_update(self, run: Run) -> Evidence | None:
        rank = run.active[0]
        if any(self._repeats(identity(micro), rank.updates) for micro in rank.update.micro):
            return SameOrder(side=rank.who, update=self.repeat_at, rank=rank.number)
        return None

    def _repeats(self, batch: object, update: int) -> bool:
        if not batch or batch == self.previous:
            return False
        self.previous = batch
        if self.matched < len(self.opening) and batch == self.opening[self.matched]:
            if not self.matched:
                self.period, self.repeat_at = self.seen, update
            self.matched += 1
        else:
            self.matched = 0
            if len(self.opening) < _OPENING:
                self.opening.append(batch)
        self.seen += 1
        return self.period > 1 and self.matched == min(self.period, _OPENING)
