"""What the models' outputs, and the loss's gradient for them, say about where a gap arose, and evaluations' outputs."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from parity.compare.comparators import LIMIT, Comparator, Score, ScoredEvaluation, ScoredUpdate, Unmatched
from parity.compare.wholes import added, score, times
from parity.trace.format import EVALUATED_VECTORS
from parity.trace.measures import Evaluated, Measures, Pass, Summed, Vectors, read_evaluated

Parts = list[list[Vectors]]
"""One output: for each micro-batch on each rank, from each call that gives it."""

_EXPLAINED = 0.3


def _parts(ranks: list[Measures], name: str) -> Parts:
    passes: list[Pass] = [each for rank in ranks for each in rank.passes]
    parts = ([output for output in each.outputs if output.name == name] for each in passes)
    return list(filter(None, parts))


def _summed(parts: Parts, used: bool) -> Summed | None:
    outputs = [output for part in parts for output in part]
    found = [summed for output in outputs if (summed := output.used if used else output.all)]
    if not found or len(found) < len(outputs):
        return None
    return Summed(sum(s.vectors for s in found), sum(s.squares for s in found), added(s.features for s in found))


def _values(pairs: list[list[Parts]], used: bool, rounding: float) -> Score | None:
    sums = [[summed for parts in pair if (summed := _summed(parts, used))] for pair in pairs]
    if any(len(pair) < 2 or pair[0].vectors != pair[1].vectors for pair in sums):
        return None
    mine, theirs = (math.hypot(math.sqrt(summed.squares), *summed.features) for summed in sums[0])
    if not (math.isfinite(mine) or math.isfinite(theirs)):  # Masked with infinities.
        return None
    return score([(a.features, b.features) for a, b in sums], rounding * mine, (mine, theirs))


def _counts(parts: Parts) -> list[int]:
    return [sum(output.used.vectors for output in part if output.used) for part in parts]


def _direction(parts: Parts, by_count: bool = False) -> Sequence[float]:
    """Of the gradient for the outputs. Its size depends on how ranks average."""
    weights = _counts(parts) if by_count else [1] * len(parts)
    whole = added(times(o.gradient, w) for part, w in zip(parts, weights, strict=True) for o in part if o.gradient)
    return times(whole, 1 / (math.hypot(*whole) or 1))


def _gradient(scored: ScoredUpdate, pairs: list[list[Parts]]) -> None:
    def gap(by_count: tuple[bool, bool]) -> Score:
        directions = [(_direction(a, by_count[0]), _direction(b, by_count[1])) for a, b in pairs]
        return score(directions, scored.rounding.outputs, (1.0, 1.0))

    scored.output_gradient = plain = gap((False, False))
    for side, parts in zip(scored.sides, pairs[0], strict=True):
        side.counts = _counts(parts)
    uneven = [len(set(side.counts)) > 1 for side in scored.sides]
    ways = [way for way in ((False, True), (True, False), (True, True)) if way[0] <= uneven[0] and way[1] <= uneven[1]]
    best = min(ways, key=lambda way: gap(way).gap, default=None)
    if best and plain.value > 1 and gap(best).gap < _EXPLAINED * plain.gap and gap(best).value < 2 * LIMIT:
        scored.mean_of_means = best


def score_outputs(scored: ScoredUpdate, runs: list[list[list[Measures]]]) -> None:
    """`runs` has, for each pair of runs and each side, one rank for each share of the data."""
    names = [{output.name for rank in side for each in rank.passes for output in each.outputs} for side in runs[0]]
    best = []
    for name in sorted(names[0] & names[1]):
        pairs = [[_parts(ranks, name) for ranks in pair] for pair in runs]
        if found := [each for used in (False, True) if (each := _values(pairs, used, scored.rounding.outputs))]:
            best.append(min(found, key=lambda each: each.value))
        if not scored.output_gradient and all(any(_counts(parts)) for pair in pairs for parts in pair):
            _gradient(scored, pairs)
    scored.outputs = min(best, key=lambda each: each.value, default=None)
    scored.after_layers = any(each.value > 2 * LIMIT for each in best)


def _unmatched(sides: list[list[Evaluated]], name: str, rtol: float) -> Unmatched:
    """A rank keeps the vectors with the lowest keys. Well under the least of their bounds, both sides have kept all."""
    ranks = [[rank.outputs.get(name, []) for rank in side] for side in sides]
    bound = min(
        (rows[-1][0] / 2 for side in ranks for rows in side if len(rows) == EVALUATED_VECTORS), default=math.inf
    )
    mine, theirs = (sorted(row[1:] + row[:1] for rows in side for row in rows) for side in ranks)
    usual = median(math.hypot(x, y) for x, y, *_ in mine)

    def paddings(rows: Sequence[tuple[float, ...]], others: Sequence[tuple[float, ...]]) -> list[bool]:
        """Of each vector that is not among the others: whether it may be padding."""
        found = []
        for x, y, padding, _ in (row for row in rows if row[3] < bound):
            reach = rtol * max(usual, math.hypot(x, y))
            near = range(bisect_left(others, (x - reach,)), bisect_right(others, (x + reach, math.inf)))
            if not any(abs(others[place][1] - y) <= reach for place in near):
                found.append(bool(padding))
        return found

    a, b = paddings(mine, theirs), paddings(theirs, mine)
    x, y = (sum(row[3] < bound for row in rows) for rows in (mine, theirs))
    return Unmatched((len(a), len(b)), (a.count(False), b.count(False)), (x, y))


def score_evaluations(folders: tuple[Path, Path], comparator: Comparator) -> dict[int, ScoredEvaluation]:
    scored, others = {}, read_evaluated(folders[1])
    theirs = next(others, None)
    for mine in read_evaluated(folders[0]):
        update = mine[0].update
        while theirs and theirs[0].update < update:
            theirs = next(others, None)
        if theirs and theirs[0].update == update:
            x, y = ({name for rank in side for name in rank.outputs} for side in (mine, theirs))
            rtol = comparator.at(update, "evaluation").rtol or 0
            outputs = [_unmatched([mine, theirs], name, rtol) for name in sorted(x & y)]
            drew = all(any(rank.drew for rank in side) for side in (mine, theirs))
            dropout = [next((rank.dropout for rank in side if rank.dropout), False) for side in (mine, theirs)]
            scored[update] = ScoredEvaluation([each for each in outputs if all(each.of)], drew, dropout)
    return scored
