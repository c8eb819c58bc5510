"""Where a side's real values leave its own widened ones."""

from collections import Counter
from collections.abc import Hashable, Iterator

from parity.compare.evidence import Evidence, Who, found
from parity.compare.values.explaining import place, source_lines
from parity.compare.values.following import ordered_gap
from parity.trace.values import Observed, Value

_JUMP = 8


def _keys(values: list[Value]) -> Iterator[Hashable]:
    """Code that tests a dtype may call other operators in the two runs."""
    counts: Counter[Hashable] = Counter()
    for value in values:
        counts[value.name, value.line] += 1
        yield value.name, value.line, counts[value.name, value.line]


def _gap(x: Value, y: Value) -> float:
    if x.nan != y.nan:
        return 1.0
    return max(map(ordered_gap, x.tokens, y.tokens), default=ordered_gap(x.whole, y.whole))


def explain_precision(real: Observed, wide: Observed, epsilon: float, who: Who) -> Evidence | None:
    """The operator that first makes much of a small gap, and the one that rounded what it was given."""
    values, others = real.values, dict(zip(_keys(wide.values), wide.values, strict=True))
    gaps: list[float] = []
    given: list[float] = []
    for value, key in zip(values, _keys(values), strict=True):
        given.append(max((gaps[parent] for parent in value.parents), default=0.0))
        gaps.append(_gap(value, others[key]) if key in others else given[-1])
    jumps = [gap / max(before, epsilon, 1e-16) for gap, before in zip(gaps, given, strict=True)]
    if max(jumps, default=0) < 2:
        return None
    first = origin = next(n for n, jump in enumerate(jumps) if jump >= min(_JUMP, max(jumps)))
    while (given[origin] and not values[origin].varies) or (origin == first and given[origin]):
        origin = max(values[origin].parents, key=gaps.__getitem__)
    origin = first if values[origin].varies else origin
    seen = found("operation", "rounds", at_x=place(values[first]), gap=gaps[first], who=who)
    curve = [(number + 1, gap) for number, gap in enumerate(gaps) if values[number].varies]
    seen = seen.but(origin=place(values[origin]) if origin != first else None, gaps=curve[:: 1 + len(curve) // 300])
    return seen.but(lines=source_lines(who, [values[origin], values[first]]))
