"""The gradients of two implementations' inputs and weights, given the same gradient for their outputs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from parity.compare.values.weights import Weights
from parity.trace.values import Observed, Value


@dataclass(frozen=True)
class Group:
    """An input, or the weights of each side that hold the same numbers between them."""

    numbers: tuple[tuple[int, ...], tuple[int, ...]]
    """Each one's place among its side's tensors that have a gradient."""
    names: tuple[str, ...]
    is_input: bool = False


def _sources(observed: Observed) -> list[Value]:
    return [each for each in observed.values if each.whole_gradient]


def _size(values: list[Value]) -> int:
    return sum(math.prod(each.shape) for each in values)


def _joined(mine: list[Value], theirs: list[Value]) -> Iterator[tuple[list[Value], list[Value]]]:
    """Through whichever weights are parts of one another."""
    others = Weights(theirs)
    related = {x: set(others.related(x)) for x in mine}
    while related:
        x, ys = related.popitem()
        xs = [x]
        while more := [each for each, its in related.items() if its & ys]:
            xs += more
            ys = ys.union(*map(related.pop, more))
        yield xs, [each for each in theirs if each in ys]


def groups(a: Observed, b: Observed) -> tuple[list[Group], list[str]]:
    """And the names of the first side's weights that the second does not have as they are."""
    sources, found, left = (_sources(a), _sources(b)), [], []
    inputs = [[n for n, each in enumerate(side) if each.kind == "input"] for side in sources]
    found += [Group(((x,), (y,)), (sources[0][x].name,), True) for x, y in zip(*inputs, strict=True)]
    for xs, ys in _joined(*([each for each in side if each.kind != "input"] for side in sources)):
        if _size(xs) == _size(ys):
            numbers = tuple(map(sources[0].index, xs)), tuple(map(sources[1].index, ys))
            found.append(Group(numbers, tuple(each.name for each in (*ys, *xs))))
        else:
            left += [each.name or "a tensor" for each in xs]
    return found, left


def sketches(observed: Observed, side: int, found: list[Group]) -> list[list[float]]:
    """A norm and projections for each group. Those of weights do not depend on how the numbers are arranged."""
    sources, result = _sources(observed), []
    for group in found:
        values = [sources[number] for number in group.numbers[side]]
        total = [sum(column) for column in zip(*(each.whole_gradient for each in values), strict=True)]
        norm = math.hypot(*(each.whole_gradient[2] for each in values))
        root = _size(values) ** 0.5 or 1
        weights = math.hypot(*(each.whole[2] for each in values)) / root
        unordered = [total[0] / root, total[1] / root, total[-1] / weights if weights else 0]
        result.append([norm, *(total[3:7] if group.is_input else unordered)])
    return result


def gaps(mine: list[list[float]], theirs: list[list[float]]) -> list[float]:
    """A gradient that should be zero, as that of the keys' bias, is measured against a typical one."""
    typical = median([each[0] for each in mine] or [0])
    found = [math.dist(x, y) / 2 / (max(x[0], y[0], typical) or 1) for x, y in zip(mine, theirs, strict=True)]
    return [math.inf if math.isnan(each) else each for each in found]
