"""The arithmetic of several gaps between two sketches."""

import math
from collections.abc import Sequence

from parity.compare.equivalence.wholes import added, less, times
from parity.compare.floor import Score

Vectors = tuple[Sequence[float], Sequence[float]]
_FEW = 32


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
