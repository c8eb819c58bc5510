"""What is held against what, update by update: rank against rank, or one global batch against the other."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from parity.compare.alignment import Alignment
from parity.compare.context import Context
from parity.compare.join import Join
from parity.compare.pairing.pair import Pair

Pairs = dict[int, Pair]


class Pairing(Protocol):
    alignment: Alignment | None
    limit: int | None
    join: Join | None

    def pairs(self, context: Context) -> Pairs: ...

    def walk(self, context: Context, pairs: Pairs) -> Iterator[Pairs]:
        """Move both runs on, to their ends. Yields at each update the pairs to check: none, once the runs part."""


@dataclass
class RankWithRank:
    alignment: Alignment | None = None
    """Given if the second run was replayed on the first."""
    limit: int | None = None
    """Only so many updates, from the start."""
    join: Join | None = None

    def pairs(self, context: Context) -> Pairs:
        a, b = context.runs
        return {number: Pair(rank, b.ranks[number], context) for number, rank in a.ranks.items() if number in b.ranks}

    def walk(self, context: Context, pairs: Pairs) -> Iterator[Pairs]:
        while any([run.advance() for run in context.runs]):  # noqa: C419 (both must advance)
            context.update += 1
            mine, theirs = ({rank.number for rank in run.active} for run in context.runs)
            if not context.parted and mine != theirs:
                context.parted = context.update, min(mine ^ theirs)
            yield {} if context.parted else {number: pairs[number] for number in sorted(mine)}


@dataclass
class GlobalBatch:
    """Each update as a whole, on any numbers of ranks. Pairs serve for what every rank has alike, such as settings."""

    alignment: Alignment | None = None
    limit: int | None = None
    join: Join | None = None

    def pairs(self, context: Context) -> Pairs:
        a, b = context.runs
        return {n: Pair(a.ranks.get(n, a.first), rank, context) for n, rank in b.ranks.items()} if a.first else {}

    def walk(self, context: Context, pairs: Pairs) -> Iterator[Pairs]:
        while any([run.advance() for run in context.runs]):  # noqa: C419 (both must advance)
            context.update += 1
            ended = [rank.number for run in context.runs for rank in run.ranks.values() if not rank.current]
            if not context.parted and (ended or not pairs):
                context.parted = context.update, min(ended, default=0)
            yield {} if context.parted else pairs
