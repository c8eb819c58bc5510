"""Under a tolerance: the step itself, which is small beside the weights, so that a wrong one can leave them close."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median_low

from parity.compare.evidence import Evidence, found
from parity.compare.pairs import Pair
from parity.compare.runs import Rank
from parity.compare.sketches import gap, relative
from parity.trace.balance import elements, median_tensor
from parity.trace.schema import Values

ALL = -1
"""Stands for all tensors together, where a baseline has nothing finer."""
_RESOLUTION = {"bfloat16": 2.0**-7, "float16": 2.0**-10}
_SKETCH_RESOLUTION = 2e-6
# Adam and its kin take a whole step from a gradient that is only rounding error. The share of such elements goes
# with the gradients' gap, and so the steps' gap with its root. A part of one tensor may be nothing but such elements.
_AMPLIFICATION, _PARTLY_NOISE = 10, 0.25

Sketches = dict[int, Sequence[float]]


@dataclass
class _History:
    roughness: dict[tuple[int, int], float] = field(default_factory=dict)
    """By rank and tensor: the widest relative gap between the gradients so far."""


def _sketches(values: Values, jointly: bool) -> Sketches:
    if jointly or values.detail is None:
        return {ALL: values.sketch}
    return {number: sketch for number, (_, sketch) in values.detail.summaries().items()}


def _before(side: Rank, jointly: bool) -> Sketches:
    if side.optimizer.weights_before:
        return _sketches(side.optimizer.weights_before, jointly)
    starts: Sketches = {number: side.tensors[number].sketch for number in side.optimizer.group_of}
    return {ALL: [math.fsum(column) for column in zip(*starts.values(), strict=True)]} if jointly else starts


def _step(before: Sequence[float], after: Sequence[float]) -> list[float]:
    """As a sketch with no norm: that of a difference cannot be had from the two norms."""
    return [0.0, *(y - x for x, y in zip(before[1:], after[1:], strict=True))]


def _roughen(pair: Pair, history: _History, numbers: dict[int, int], jointly: bool) -> None:
    mine, theirs = pair.a.update.gradients, pair.b.update.gradients
    if pair.context.plan or mine.digest == theirs.digest:
        return
    x, y = _sketches(mine, jointly), _sketches(theirs, jointly)
    for number, other in numbers.items():
        if number in x and other in y:
            key, distance = (pair.a.number, number), max(relative(x[number], y[other]), 2e-7)
            history.roughness[key] = max(history.roughness.get(key, 0.0), distance)


def step_size(pair: Pair) -> Evidence | None:
    (a, b), context, tolerance = pair.sides, pair.context, pair.context.tolerance
    if not tolerance:
        return None
    jointly = a.update.weights.detail is None or b.update.weights.detail is None
    numbers, history = {ALL: ALL} if jointly else pair.tensors, context.memory(_History)
    _roughen(pair, history, numbers, jointly)
    if a.update.weights.digest == b.update.weights.digest:
        return None
    after_a, after_b = _sketches(a.update.weights, jointly), _sketches(b.update.weights, jointly)
    before_a, before_b = _before(a, jointly), _before(b, jointly)
    steps = {}
    for number, other in numbers.items():
        if number in after_a and number in before_a and other in after_b and other in before_b:
            start = before_a[number] if context.plan else before_b[other]  # Replay puts B back on A's weights.
            steps[number] = _step(before_a[number], after_a[number]), _step(start, after_b[other])
    layouts = {n: [a.tensors[each].layout for each in (a.optimizer.group_of if jointly else [n])] for n in steps}
    counts = {number: sum(map(elements, layouts[number])) for number in steps}
    sizes = {number: max(gap(each, [0.0] * 4) for each in both) for number, both in steps.items()}
    typical = median_tensor((sizes[number], counts[number]) for number in steps)

    excess: dict[int, float] = {}
    for number, (mine, theirs) in steps.items():
        # Three projections can understate one step many times over, and the typical one makes up for that.
        size = max(sizes[number], typical * math.sqrt(counts[number]))
        resolution = max(_RESOLUTION.get(layout.partition("[")[0], _SKETCH_RESOLUTION) for layout in layouts[number])
        unseen = resolution * after_a[number][0] + (tolerance.atol or 0) * math.sqrt(counts[number])
        explained = (tolerance.rtol or 0) + _AMPLIFICATION * math.sqrt(history.roughness.get((a.number, number), 0))
        excess[number] = (gap(mine, theirs) - unseen) / size - explained if size else 0.0
    worst = max(excess, key=lambda number: excess[number], default=None)
    if worst is None:
        return None
    margin = _PARTLY_NOISE if (a.number, worst) in history.roughness else 0
    if not (excess[worst] > margin or (len(excess) > 2 and median_low(excess.values()) > 0)):
        return None
    return found(
        "optimizer",
        "step-size",
        subject=None if jointly else a.name(worst),
        rows=[["size of the step", *(gap(each, [0.0] * 4) for each in steps[worst])]],
        distance=gap(*steps[worst]) / (sizes[worst] or 1),
    )
