"""Sorts the differences between two runs, each left to itself, into luck and faults that replay would hide."""

import math
from dataclasses import dataclass, field
from typing import Any

from parity.compare.fixes import fix
from parity.compare.result import Finding
from parity.trace.format import Record, unpack_digests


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

    def add(self, rank: int, batch: Record) -> None:
        self.batches += 1
        self.largest_batch = max(self.largest_batch, batch["examples"])
        self.indices.setdefault(rank, []).extend(batch["detail"]["indices"] or ())
        self.examples.setdefault(rank, []).extend(unpack_digests(batch["detail"]["examples"]))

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


def epochs_of(updates: dict[int, list[Record]], cut_short: bool) -> list[Epoch]:
    """An epoch is one pass over the loader that feeds training."""
    epochs: list[Epoch] = []
    for rank, records in updates.items():
        passes: dict[str, int] = {}
        for record in records:
            for batch in (micro["batches"][0] for micro in record["micro"] if micro.get("batches")):
                number = passes.setdefault(batch["detail"]["key"].partition("-")[0], len(passes))
                if number == len(epochs):
                    epochs.append(Epoch(record["update"], batch["of"]))
                epochs[number].add(rank, batch)
    if epochs and cut_short:
        epochs[-1].whole = False
    return epochs


def stored_in_another_order(a: list[Epoch], b: list[Epoch]) -> bool:
    """Whether the data sets hold their examples under other indices, so that indices say nothing."""
    mine, theirs = (side[0].by_index() if side else {} for side in (a, b))
    known = set(theirs.values())
    moved = sum(digest in known and theirs.get(index) != digest for index, digest in mine.items())
    return moved > sum(theirs.get(index) == digest for index, digest in mine.items())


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


def order_fault(a: list[Epoch], b: list[Epoch], labels: list[str], frameworks: list[str]) -> Finding | None:
    """The first way in which the epochs differ by more than a shuffle."""

    def fault(evidence: str, topic: str, number: int, side: int = 1, *rows: list[Any]) -> Finding:
        return Finding("data-order", evidence, fix(topic, frameworks[side]), b[number].update, values=list(rows))

    by_content = stored_in_another_order(a, b)
    for number, both in enumerate(zip(a, b, strict=False)):
        mine, theirs = both
        if mine.largest_batch != theirs.largest_batch:
            row = ["examples in a batch", mine.largest_batch, theirs.largest_batch]
            return fault("The runs use other batch sizes.", "batch-size", number, 1, row)
        symptoms = (
            ([_overlapping(epoch) for epoch in both], "same-examples", "gives every rank the same examples"),
            ([_unshuffled(epoch) and not by_content for epoch in both], "same-order", "does not shuffle"),
            (
                [number > 0 and _repeats(side, number) for side in (a, b)],
                "same-order",
                "repeats the last epoch's order",
            ),
        )
        for flags, topic, words in symptoms:
            if flags[0] != flags[1]:
                return fault(f"{labels[flags[1]]} {words}, and the other does not.", topic, number, flags[1])
        same = mine.covered(True) == theirs.covered(True)
        if mine.size != theirs.size and mine.size and theirs.size and not (same and mine.whole and theirs.whole):
            row = ["examples in the data set", mine.size, theirs.size]
            return fault("The training sets have other sizes.", "data-order", number, 1, row)
        if not (mine.whole and theirs.whole):
            continue
        rows = [["batches in the epoch", mine.batches, theirs.batches]]
        rows.append(["distinct examples", *(len(epoch.covered(by_content)) for epoch in both)])
        covers = (
            same or mine.covered(by_content) == theirs.covered(by_content) or _two_samples(a, b, number, by_content)
        )
        if (
            not covers
            and mine.batches == theirs.batches
            and not mine.size
            and not mine.covered(True) & theirs.covered(True)
        ):
            evidence = "The streams have no example in common: they are prepared differently, or are other examples."
            return Finding("data-content", evidence, fix("data-content"), theirs.update, alternatives=["data-order"])
        if mine.batches != theirs.batches or not covers:
            return fault(
                f"Epoch {number + 1} covers other examples, not just another order.", "data-order", number, 1, *rows
            )
    return None


def repeated_randomness(updates: list[Record]) -> int | None:
    """The first update that starts from a random state that an earlier one used, as reseeding in the loop causes."""
    seen = set()
    for record in updates:
        for state in (str(micro["rng"]) for micro in record["micro"] if micro.get("rng")):
            if state in seen:
                return int(record["update"])
            seen.add(state)
    return None
