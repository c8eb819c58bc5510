"""Which weights of two implementations hold the same numbers, though fused, split, transposed or permuted."""

import math
import re
from collections import Counter

from parity.trace.values import Line, Value

_TELLING = math.log(4)
"""A string that fits one name in four, such as "weight", singles nothing out."""


class Weights:
    """One side's, with its buffers."""

    def __init__(self, values: list[Value]) -> None:
        self.all = [each for each in values if each.axes]

    def holding(self, weight: Value) -> list[Value]:
        """Those that have all the rows of the other side's `weight`, or all its columns."""
        return [each for each in self.all if is_part_of(weight, each)]

    def related(self, weight: Value) -> list[Value]:
        """Those, and the ones that are a part of it."""
        return [each for each in self.all if is_part_of(weight, each) or is_part_of(each, weight)]


def is_part_of(part: Value, whole: Value) -> bool:
    """Vectors may have been stacked into a matrix, which has the sum of each."""
    if len(part.axes) == 1 < len(whole.axes):
        total = part.whole[0]
        return any(abs(total - each) <= 1e-7 * total for axis in whole.axes for each in axis)
    axes = ((mine, theirs) for mine in part.axes for theirs in whole.axes if mine[0] in theirs)
    return any(Counter(mine) <= Counter(theirs) for mine, theirs in axes)


def _spells(string: str, name: str) -> bool:
    """Whether its words and numbers follow one another in the name. A template's field stands for a number."""
    part, whole = (" ".join(re.findall(r"[a-zA-Z]+|\d|{.*?}", each)) for each in (string, name))
    return bool(part) and bool(re.search(rf"\b{re.sub('{.*?}', '[0-9 ]+', part)}\b", whole))


def naming_line(literals: list[tuple[Line, list[str | float]]], names: list[tuple[str, Weights]]) -> Line | None:
    """The line whose strings best single out those names, each from the others of its side.

    A conversion that only renames calls no operator, so its table is all that there is to see of it.
    """

    def worth(string: str, name: str, weights: Weights) -> float:
        if not _spells(string, name):
            return 0.0
        return math.log(len(weights.all) / max(1, sum(_spells(string, each.name) for each in weights.all)))

    scores = {line: sum(max(worth(str(each), *name) for each in own) for name in names) for line, own in literals}
    best = max(scores, key=scores.__getitem__, default=None)
    return best if best and scores[best] > _TELLING else None
