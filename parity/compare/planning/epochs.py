"""Whether two runs' epochs differ by more than a shuffle, and their samplers by more than chance."""

import math
from collections import Counter
from dataclasses import dataclass, field
from statistics import fmean, variance

from parity.compare.context import ReplayPlan
from parity.compare.evidence import Evidence, Row, Sides, Who, found
from parity.compare.runs import Run
from parity.trace.schema import Batch

_SIGMAS = 6.5
_LEAST_BATCHES, _COMMONEST = 8, 16


@dataclass
class Epoch:
    update: int
    """Its first."""
    size: int | None
    batches: int = 0
    largest_batch: int = 0
    indices: dict[int, list[int]] = field(default_factory=dict)
    """By rank."""
    examples: dict[int, list[int]] = field(default_factory=dict)
    whole: bool = True
    labels: list[list[Counter[int]]] = field(default_factory=list)
    """For each batch: how often each value comes, in each field that has one integer for each example."""

    def add(self, rank: int, batch: Batch) -> None:
        self.batches += 1
        self.largest_batch = max(self.largest_batch, batch.examples)
        self.indices.setdefault(rank, []).extend(batch.sampled())
        self.examples.setdefault(rank, []).extend(batch.example_digests())
        self.labels.append(list(map(Counter, batch.labels())))

    def covered(self, by_content: bool) -> set[int]:
        return {
            item
            for items in (self.examples if by_content or not self.size else self.indices).values()
            for item in items
        }

    def order(self) -> list[int]:
        return next(iter(self.indices.values())) or next(iter(self.examples.values()))

    def by_index(self) -> dict[int, int]:
        return {i: e for rank in self.indices for i, e in zip(self.indices[rank], self.examples[rank], strict=False)}


class Epochs:
    """An epoch is one pass over the loader that feeds training."""

    def __init__(self) -> None:
        self._epochs: list[Epoch] = []
        self._passes: dict[int, dict[str, int]] = {}

    def watch(self, run: Run) -> None:
        for rank in run.active:
            for batch in (micro.batches[0] for micro in rank.update.micro if micro.batches):
                self.add(rank.number, rank.updates, batch)

    def add(self, rank: int, update: int, batch: Batch) -> Epoch:
        passes = self._passes.setdefault(rank, {})
        number = passes.setdefault(batch.source, len(passes))
        if number == len(self._epochs):
            self._epochs.append(Epoch(update, batch.of))
        self._epochs[number].add(rank, batch)
        return self._epochs[number]

    def finish(self, cut_short: bool) -> list[Epoch]:
        if self._epochs and cut_short:
            self._epochs[-1].whole = False
        return self._epochs


def stored_in_another_order(a: list[Epoch], b: list[Epoch]) -> bool:
    """Whether the data sets hold their examples under other indices, so that indices say nothing."""
    mine, theirs = (side[0].by_index() if side else {} for side in (a, b))
    known = set(theirs.values())
    moved = sum(digest in known and theirs.get(index) != digest for index, digest in mine.items())
    stayed = sum(theirs.get(index) == digest for index, digest in mine.items())
    # Where inputs have slipped against their labels, some examples turn up under another index too, but not most.
    seen = min(1.0, len(theirs) / (b[0].size or 1)) if b else 0.0
    expected = len(mine) * seen
    return moved > stayed and moved + stayed >= 0.9 * expected - 4 * math.sqrt(expected * (1 - seen))


def _repeats(epochs: list[Epoch], number: int) -> bool:
    now, before = epochs[number].order(), epochs[number - 1].order()
    return len(now) >= 8 and now == before[: len(now)]


def _unshuffled(epoch: Epoch) -> bool:
    order = next(iter(epoch.indices.values()))
    return len(order) >= 12 and order == sorted(order)


def _overlapping(epoch: Epoch) -> bool:
    shares = [set(examples) for examples in epoch.examples.values()]
    return len(shares) > 1 and len(shares[0]) >= 8 and shares[0] == shares[1]


def _keeps_to_one_subset(epochs: list[Epoch], size: int, by_content: bool) -> bool:
    """Whether every epoch leaves out the same examples, more often than chance would once in a thousand times."""
    subsets = [epoch.covered(by_content) for epoch in epochs if epoch.whole]
    kept = min(size, len(subsets[0]))
    log_choices = math.lgamma(size + 1) - math.lgamma(kept + 1) - math.lgamma(size - kept + 1)
    return all(subset == subsets[0] for subset in subsets) and (len(subsets) - 1) * log_choices > math.log(1000)


def _two_samples(a: list[Epoch], b: list[Epoch], number: int, by_content: bool) -> bool:
    """Whether both sides leave examples out at random, as drop_last or sampling with replacement does."""
    mine, theirs, size = a[number].covered(by_content), b[number].covered(by_content), a[number].size
    if not size or size != b[number].size or max(len(mine), len(theirs)) >= size:
        return False
    if any(_keeps_to_one_subset(side, size, by_content) for side in (a, b)):
        return False
    same_count = abs(len(mine) - len(theirs)) <= 4 * math.sqrt(min(len(mine), size - len(mine)))
    # The overlap of two random subsets is hypergeometric.
    expected = len(mine) * len(theirs) / size
    deviation = math.sqrt(expected * (1 - len(mine) / size) * (1 - len(theirs) / size))
    return same_count and len(mine & theirs) >= expected - 5 * deviation - 1


def are_random_streams(a: list[Epoch], b: list[Epoch]) -> bool:
    """Whether no example comes again in either stream's second epoch, as when it is augmented."""
    return all(
        len(side) > 1 and not side[0].size and side[0].covered(True).isdisjoint(side[1].covered(True))
        for side in (a, b)
    )


def order_fault(a: list[Epoch], b: list[Epoch], sides: Sides) -> Evidence | None:
    """The first way in which the epochs differ by more than a shuffle."""

    def fault(pattern: str, number: int, *rows: Row, side: Who = sides[1]) -> Evidence:
        return found(
            "data-order", pattern, micro=None, epoch=number + 1, side=side, update=b[number].update, rows=list(rows)
        )

    by_content = stored_in_another_order(a, b)
    for number, both in enumerate(zip(a, b, strict=False)):
        mine, theirs = both
        if mine.largest_batch != theirs.largest_batch:
            return fault("batch-size", number, ["examples in a batch", mine.largest_batch, theirs.largest_batch])
        symptoms = [
            ("shared-examples", [_overlapping(epoch) for epoch in both]),
            ("same-order", [_unshuffled(epoch) and not by_content for epoch in both]),
            ("same-order", [number > 0 and _repeats(side, number) for side in (a, b)]),
        ]
        for symptom, (in_a, in_b) in symptoms:
            if in_a != in_b:
                return fault(symptom, number, side=sides[0] if in_a else sides[1])
        same, whole = mine.covered(True) == theirs.covered(True), mine.whole and theirs.whole
        if mine.size != theirs.size and mine.size and theirs.size and not (same and whole):
            return fault("coverage", number, ["examples in the data set", mine.size, theirs.size])
        if not whole or (mine.batches == theirs.batches and are_random_streams(a, b)):
            continue
        covers = (
            same or mine.covered(by_content) == theirs.covered(by_content) or _two_samples(a, b, number, by_content)
        )
        disjoint = not mine.size and mine.covered(True).isdisjoint(theirs.covered(True))
        if not covers and mine.batches == theirs.batches and disjoint:
            return found("data-content", "disjoint", update=theirs.update, alternatives=["data-order"])
        if mine.batches != theirs.batches or not covers:
            distinct = ["distinct examples", *(len(epoch.covered(by_content)) for epoch in both)]
            return fault("coverage", number, ["batches in the epoch", mine.batches, theirs.batches], distinct)
    return None


def _draws(epochs: list[Epoch], by_content: bool) -> Counter[int]:
    ranks = (epoch.examples if by_content or not epoch.size else epoch.indices for epoch in epochs)
    return Counter(item for by_rank in ranks for items in by_rank.values() for item in items)


def _other_examples(mine: Counter[int], theirs: Counter[int]) -> bool:
    """Under the same odds, each draw of an example is as likely to be one run's as the other's."""
    counts = [(mine[item], theirs[item]) for item in mine | theirs if mine[item] + theirs[item] > 1]
    excess = sum((x - y) ** 2 / (x + y) - 1 for x, y in counts)
    return excess > _SIGMAS * math.sqrt(sum(2 * (1 - 1 / (x + y)) for x, y in counts)) + 3 * _SIGMAS


def _other_share(mine: list[Counter[int]], theirs: list[Counter[int]]) -> tuple[float, float] | None:
    """The batch is the unit, since a sampler may fill each one from few classes."""
    for label, _ in sum((*mine, *theirs), Counter()).most_common(_COMMONEST):
        x, y = ([batch[label] / (batch.total() or 1) for batch in side] for side in (mine, theirs))
        share, examples = fmean(x + y), sum(batch.total() for batch in mine)
        spread = max(variance(x) / len(x) + variance(y) / len(y), 2 * share * (1 - share) / (examples or 1))
        if abs(fmean(x) - fmean(y)) > _SIGMAS * (1 + 8 / len(x)) * math.sqrt(spread):
            return fmean(x), fmean(y)
    return None


def other_odds(a: list[Epoch], b: list[Epoch], plan: ReplayPlan) -> Evidence | None:
    a, b = a[: len(b)], b[: len(a)]
    mine, theirs = _draws(a, plan.by_content), _draws(b, plan.by_content)
    batches = [[labels for epoch in side for labels in epoch.labels] for side in (a, b)]
    if mine == theirs or mine.total() != theirs.total() or not a[0].size:
        return None
    seen = found("data-order", "odds", update=b[0].update)
    if _other_examples(mine, theirs):
        return seen.but(favoured="examples", rows=[["distinct examples", len(mine), len(theirs)]])
    fields = {len(labels) for side in batches for labels in side}
    if len(fields) == 1 and min(map(len, batches)) >= _LEAST_BATCHES and mine.keys() != theirs.keys():
        x, y = ([sum(labels, Counter()) for labels in side] for side in batches)
        if shares := _other_share(x, y):
            return seen.but(favoured="labels", rows=[["share of one label", *shares]])
    if all(epoch.whole for epoch in (*a, *b)) and max(mine.values()) > 2 * len(a):
        plan.leave("small differences in the sampler's odds, which are compared only statistically")
    return None
