"""Which weights of two implementations hold the same numbers, though fused, split, transposed or permuted."""

from collections import Counter

from parity.trace.values import Value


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
