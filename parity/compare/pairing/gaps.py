"""Which tensors of a stage differ, and by how much."""

import math
from dataclasses import dataclass
from statistics import median_low
from typing import TYPE_CHECKING

from parity.compare.closeness import gap, relative
from parity.compare.evidence import Row
from parity.trace.balance import balanced, elements, median_element, median_tensor
from parity.trace.schema import Values

if TYPE_CHECKING:
    from parity.compare.pairing.pair import Pair

_LEAST_NOISE, _NOISE_MARGIN = 1e-4, 100


@dataclass
class Gap:
    """A tensor that differs. The name is empty where only all tensors together are known."""

    name: str
    distance: float
    norms: list[float | None]


def gap_rows(gaps: list[Gap], what: str) -> list[Row]:
    return [[f"{what} of {gap.name or 'all tensors'}", *gap.norms] for gap in gaps[:3]]


def _balanced_gap(pair: "Pair", a: Values, b: Values, weights: bool) -> tuple[float, bool] | None:
    """The distance between the stages with each tensor at unit norm, and whether the tolerance allows it."""
    found = []
    for side, values in zip(pair.sides, (a, b), strict=True):
        if values.detail:
            sizes = {number: elements(tensor.layout) for number, tensor in enumerate(side.tensors)}
            found.append(balanced(values.detail.summaries(), sizes, weights))
        elif values.balanced:
            found.append(list(values.balanced))
    if len(found) < 2 or found[0][0] != found[1][0] or not found[0][0]:
        return None
    (count, floor, *mine), (_, _, *theirs) = found
    tolerance, distance = pair.context.closeness, gap(mine, theirs) / math.sqrt(count)
    return distance, distance <= (tolerance.rtol or 0) + ((tolerance.atol or 0) / floor if floor else 0)


def _jointly(pair: "Pair", a: Values, b: Values, weights: bool) -> list[Gap]:
    context, whole = pair.context, Gap("", relative(a.sketch, b.sketch), [a.sketch[0], b.sketch[0]])
    if not context.closeness:
        return [whole]
    each = _balanced_gap(pair, a, b, weights)
    masked = each and not math.isfinite(a.sketch[0]) and not math.isfinite(b.sketch[0])
    if not masked and not context.close(a.sketch, b.sketch, sum(elements(t.layout) for t in pair.a.tensors)):
        return [whole]
    if each is None:
        context.leave("small tensors beside large ones, which share one sketch in the baseline")
        return []
    whole.distance, allowed = each
    context.tolerate(whole.distance if allowed else 0.0)
    return [] if allowed else [whole]


def find_gaps(pair: "Pair", a: Values, b: Values, one_sided: bool, weights: bool) -> list[Gap]:
    if a.detail is None or b.detail is None:
        return [] if a.digest == b.digest else _jointly(pair, a, b, weights)
    # The joint digest knows a tensor by its starting value, so it misses a swap of two that start alike.
    if a.digest == b.digest and (not pair.twins or (a.detail == b.detail and pair.same_numbers)):
        return []
    mine, theirs = a.detail.summaries(), b.detail.summaries()
    found, differing = [], {}
    for number, (digest, sketch) in mine.items():
        other = theirs.pop(pair.tensors.get(number, -1), None)
        if a.digest == b.digest and number not in pair.twins:
            continue
        if other is None and one_sided:
            found.append(Gap(pair.a.name(number), 1.0, [sketch[0], None]))
        elif other and other[0] != digest:
            differing[number] = sketch, other[1], elements(pair.a.tensors[number].layout)
    if one_sided and a.digest != b.digest:
        found += [Gap(pair.b.name(number), 1.0, [None, sketch[0]]) for number, (_, sketch) in theirs.items()]

    # A tensor that is all rounding error, as a key bias's gradient is, may differ by as much as rounding explains in
    # a typical one. The weights that follow such a gradient wander further, and their steps are judged apart.
    noise = _NOISE_MARGIN * median_low([relative(x, y) for x, y, _ in differing.values()] or [0.0])
    noise, typical = max(noise, _LEAST_NOISE), median_tensor((x[0], size) for x, _, size in differing.values())
    parameters = {number for number in differing if weights and pair.a.tensors[number].kind == "parameter"}
    wandering = median_element((differing[number][0][0], differing[number][2]) for number in parameters)
    if math.isfinite(a.sketch[0]):
        wandering = min(wandering, a.sketch[0] / math.sqrt(sum(elements(pair.a.tensors[n].layout) for n in mine) or 1))
    for number, (x, y, size) in differing.items():
        rounding = typical if pair.context.closeness.needed([0.0], [gap(x, y)], size, typical) <= noise else 0.0
        if not pair.context.close(x, y, size, wandering if number in parameters else rounding):
            found.append(Gap(pair.a.name(number), relative(x, y), [x[0], y[0]]))
    return sorted(found, key=lambda each: -each.distance)
