"""Warnings about which examples an epoch meets."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from parity.compare.evidence import Evidence, Who
from parity.compare.runs import Rank, Run
from parity.compare.warnings.watch import Watch, at
from parity.trace.schema import Batch, Promise

_MOST_EXAMPLES = 1 << 26
_ENOUGH = 8
"""Examples that must all repeat before chance is ruled out."""


class NeverSeen(Evidence):
    cause = "examples-never-seen"
    missing: int
    of: int
    promise: Promise

    @property
    def twice(self) -> bool:
        return len(self.promise.sharded) > 1

    def sentence(self, a: Who, b: Who) -> str:
        share = f"{self.missing:,} of its {self.of:,} examples"
        text = f"A whole epoch of the loader{at(self.promise.where)} leaves out {share}."
        return f"{text} Its DistributedSampler is sharded a second time." if self.twice else text


class Repeated(Evidence):
    cause = "examples-repeat"
    count: int
    promise: Promise

    def sentence(self, a: Who, b: Who) -> str:
        return (
            f"Each of the first {self.count:,} examples of the stream{at(self.promise.where)} comes "
            f"{self.promise.workers} times, once from each of the loader's workers."
        )


def _batches(rank: Rank) -> Iterator[tuple[str, Batch]]:
    """Each with its pass."""
    return ((batch.source, batch) for micro in rank.update.micro for batch in micro.batches[:1])


@dataclass
class _Epoch:
    key: str
    promise: Promise
    of: int | None
    batches: int = 0
    examples: Counter[int] = field(default_factory=Counter)


class NeverSeenWatch(Watch):
    """Judges the first epoch, if every rank trains on all of it."""

    def __init__(self) -> None:
        self.epochs: dict[int, _Epoch] = {}
        self.seen, self.largest, self.done = bytearray(), 0, False

    def at_update(self, run: Run) -> Evidence | None:
        for rank in () if self.done else run.active:
            for key, batch in _batches(rank):
                self._take(rank.number, key, batch)
        whole = [epoch for epoch in self.epochs.values() if epoch.batches == epoch.promise.batches]
        if self.done or not whole or len(whole) < run.world:
            return None
        self.done, missing = True, self.seen.count(0)
        if missing <= (self.largest + 1) * run.world:
            return None
        return NeverSeen(missing, len(self.seen), whole[0].promise, side=run.who, update=run.updates)

    def _take(self, rank: int, key: str, batch: Batch) -> None:
        if rank not in self.epochs:
            promise = batch.detail and batch.detail.opens
            if not (promise and promise.sharded and batch.of and batch.of <= _MOST_EXAMPLES):
                self.done = True
                return
            self.seen = self.seen or bytearray(batch.of)
            self.epochs[rank] = _Epoch(key, promise, batch.of)
        if (epoch := self.epochs[rank]).key != key:
            return
        epoch.batches, self.largest = epoch.batches + 1, max(self.largest, batch.examples)
        if epoch.of != len(self.seen) or not all(0 <= index < len(self.seen) for index in batch.sampled() or [-1]):
            self.done = True
            return
        for index in batch.sampled():
            self.seen[index] = 1


class RepeatWatch(Watch):
    """Judges a stream's first pass after each round of its workers."""

    _ROUNDS = 16

    def __init__(self) -> None:
        self.epoch: _Epoch | None = None
        self.done = False

    def at_update(self, run: Run) -> Evidence | None:
        for key, batch in () if self.done else _batches(run.active[0]):
            if self.epoch is None and batch.detail and batch.detail.opens:
                self.epoch = _Epoch(key, batch.detail.opens, batch.of)
            epoch = self.epoch
            if (
                not epoch
                or epoch.of
                or epoch.promise.workers < 2
                or epoch.batches > self._ROUNDS * epoch.promise.workers
            ):
                self.done = True
                return None
            if epoch.key != key:
                continue
            epoch.batches += 1
            epoch.examples.update(batch.example_digests())
            workers, counts = epoch.promise.workers, epoch.examples.values()
            alike = (
                not any(count % workers for count in counts) and sum(count == workers for count in counts) >= _ENOUGH
            )
            if alike and not epoch.batches % workers:
                return Repeated(epoch.examples.total() // workers, epoch.promise, side=run.who, update=run.updates)
        return None
