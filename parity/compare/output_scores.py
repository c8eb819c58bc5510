"""What the models' outputs, and the loss's gradient for them, say about where a gap arose."""

import math
from collections.abc import Sequence

from parity.compare.comparators import LIMIT, Score, ScoredUpdate
from parity.compare.wholes import added, score, times
from parity.trace.measures import Measures, Pass, Summed, Vectors

Parts = list[list[Vectors]]
"""One output: for each micro-batch on each rank, from each call that gives it."""

_OF_ITSELF = {False: 2.0**-20, True: 2.0**-9}
_EXPLAINED = 0.3


def _parts(ranks: list[Measures], name: str) -> Parts:
    passes: list[Pass] = [each for rank in ranks for each in rank.passes]
    return [[output for output in each.outputs if output.name == name] for each in passes]


def _summed(parts: Parts, used: bool) -> Summed | None:
    outputs = [output for part in parts for output in part]
    found = [summed for output in outputs if (summed := output.used if used else output.all)]
    if not found or len(found) < len(outputs):
        return None
    return Summed(sum(s.vectors for s in found), sum(s.squares for s in found), added(s.features for s in found))


def _values(pairs: list[list[Parts]], used: bool, low_precision: bool) -> Score | None:
    sums = [[summed for parts in pair if (summed := _summed(parts, used))] for pair in pairs]
    if any(len(pair) < 2 or pair[0].vectors != pair[1].vectors for pair in sums):
        return None
    mine, theirs = (math.hypot(math.sqrt(summed.squares), *summed.features) for summed in sums[0])
    if not (math.isfinite(mine) or math.isfinite(theirs)):  # Masked with infinities.
        return None
    return score([(a.features, b.features) for a, b in sums], _OF_ITSELF[low_precision] * mine, (mine, theirs))


def _counts(parts: Parts) -> list[int]:
    return [sum(output.used.vectors for output in part if output.used) for part in parts]


def _direction(parts: Parts, by_count: bool = False) -> Sequence[float]:
    """Of the gradient for the outputs. Its size depends on how ranks average."""
    weights = _counts(parts) if by_count else [1] * len(parts)
    whole = added(times(o.gradient, w) for part, w in zip(parts, weights, strict=True) for o in part if o.gradient)
    return times(whole, 1 / (math.hypot(*whole) or 1))


def _gradient(scored: ScoredUpdate, pairs: list[list[Parts]], low_precision: bool) -> None:
    def gap(by_count: tuple[bool, bool]) -> Score:
        directions = [(_direction(a, by_count[0]), _direction(b, by_count[1])) for a, b in pairs]
        return score(directions, _OF_ITSELF[low_precision], (1.0, 1.0))

    scored.output_gradient = plain = gap((False, False))
    for side, parts in zip(scored.sides, pairs[0], strict=True):
        side.counts = _counts(parts)
    uneven = [len(set(side.counts)) > 1 for side in scored.sides]
    ways = [way for way in ((False, True), (True, False), (True, True)) if way[0] <= uneven[0] and way[1] <= uneven[1]]
    best = min(ways, key=lambda way: gap(way).gap, default=None)
    if best and plain.value > 1 and gap(best).gap < _EXPLAINED * plain.gap and gap(best).value < 2 * LIMIT:
        scored.mean_of_means = best


def score_outputs(scored: ScoredUpdate, runs: list[list[list[Measures]]], low_precision: bool) -> None:
    """`runs` has, for each pair of runs and each side, one rank for each share of the data."""
    names = [{output.name for rank in side for each in rank.passes for output in each.outputs} for side in runs[0]]
    best = []
    for name in sorted(names[0] & names[1]):
        pairs = [[_parts(ranks, name) for ranks in pair] for pair in runs]
        if found := [each for used in (False, True) if (each := _values(pairs, used, low_precision))]:
            best.append(min(found, key=lambda each: each.value))
        if not scored.output_gradient and all(any(_counts(parts)) for pair in pairs for parts in pair):
            _gradient(scored, pairs, low_precision)
    scored.outputs = min(best, key=lambda each: each.value, default=None)
    scored.after_layers = any(each.value > 2 * LIMIT for each in best)
