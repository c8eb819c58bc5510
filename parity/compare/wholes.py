"""Sketches of whole tensors, from those of the pieces on each rank, and the gaps between two such."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from parity.compare.comparators import Score
from parity.trace.measures import Sketched

Vectors = tuple[Sequence[float], Sequence[float]]
_APART, _NEGLIGIBLE = 2.0**-6, 1e-5
_FEW = 32


@dataclass(frozen=True)
class Whole:
    buckets: Sequence[float]
    norm: float


def added(vectors: Iterable[Sequence[float]]) -> list[float]:
    return list(map(sum, zip(*vectors, strict=True)))


def times(vector: Sequence[float], factor: float) -> list[float]:
    return [value * factor for value in vector]


def less(first: Sequence[float], second: Sequence[float]) -> list[float]:
    return [x - y for x, y in zip(first, second, strict=True)]


def _copies(ranks: Iterable[list[Sketched]]) -> dict[tuple[int, str], list[Sketched]]:
    found: dict[tuple[int, str], list[Sketched]] = {}
    for sketches in ranks:
        for sketch in sketches:
            found.setdefault((sketch.number, sketch.piece), []).append(sketch)
    return found


def wholes(ranks: Iterable[list[Sketched]], averaged: bool = False) -> dict[int, Whole]:
    """Where several ranks have a piece, the first speaks for it, unless they are to be `averaged`."""
    pieces: dict[int, list[Sequence[float]]] = {}
    estimated = set()
    for (number, piece), copies in _copies(ranks).items():
        numbers: Sequence[float] = copies[0].numbers()
        if averaged and len({copy.packed for copy in copies}) > 1:
            numbers = times(added(copy.numbers() for copy in copies), 1 / len(copies))
            estimated.add(number)
        if "term" in piece:
            estimated.add(number)
        pieces.setdefault(number, []).append(numbers)
    sums = {number: parts[0] if len(parts) == 1 else added(parts) for number, parts in pieces.items()}
    return {n: Whole(s[1:], math.hypot(*s[1:]) if n in estimated else math.sqrt(s[0])) for n, s in sums.items()}


def unsynchronised(ranks: list[list[Sketched]]) -> list[int]:
    """The tensors of which ranks hold other copies, by more than kernels that are not deterministic explain."""
    copies, found = _copies(ranks), set()
    largest = max((math.sqrt(each[0].numbers()[0]) for each in copies.values()), default=0.0)
    for (number, _), each in copies.items():
        first = each[0].numbers()[1:]
        allowed = _APART * math.hypot(*first) + _NEGLIGIBLE * largest
        gaps = [math.dist(first, other.numbers()[1:]) for other in each[1:] if other.packed != each[0].packed]
        if any(gap > allowed for gap in gaps):
            found.add(number)
    return sorted(found)


def same_values(a: Whole, b: Whole, half: bool) -> bool:
    return len(a.buckets) == len(b.buckets) and math.dist(a.buckets, b.buckets) <= a.norm * 2.0 ** (-7 if half else -22)


def score(pairs: Sequence[Vectors], floor: float, norms: tuple[float, float]) -> Score:
    small = len(pairs[0][0]) < _FEW
    if all(mine == theirs for mine, theirs in pairs):
        return Score(0.0, 0.0, floor, norms, small)
    gaps = [less(theirs, mine) for mine, theirs in pairs]
    mean = times(added(gaps), 1 / len(gaps))
    spread = math.hypot(*(math.dist(gap, mean) for gap in gaps)) / math.sqrt(max(1, len(gaps) - 1))
    return Score(math.hypot(*mean), spread, floor, norms, small)


def fitted_factor(tensors: Sequence[Sequence[Vectors]], left: float) -> float | None:
    """The multiple of the first run's values that the second's are, if no more than `left` of the gap remains."""
    mine, theirs = ([value for pairs in tensors for pair in pairs for value in pair[side]] for side in (0, 1))
    size = math.hypot(*mine)
    factor = sum(x * y for x, y in zip(mine, theirs, strict=True)) / (size * size) if 0 < size < math.inf else 0
    if not 0 < factor < math.inf:
        return None
    return (
        factor if math.dist(times(mine, factor), theirs) < left * min(math.dist(mine, theirs), size * factor) else None
    )
