"""The operation behind a finding, and whoever last wrote the tensor that differs, from what reruns have noted."""

from collections import Counter
from collections.abc import Hashable

from parity.compare.evidence import Evidence, Focus
from parity.compare.explainers import graphs
from parity.compare.explainers.searches import cut_by_a_collective, first_backward, first_count, first_draw, first_value
from parity.compare.sketches import LAST_BITS, relative
from parity.trace.operations import Graph, Noted, Operation

_KINDS = {
    Focus.EVALUATION: "evaluation",
    Focus.WEIGHTS: "weights",
    Focus.STEP: "stepped",
    Focus.GRADIENTS: "gradients",
    Focus.STATE: "state",
    Focus.SAVED: "saved",
}
_SEARCHES = {Focus.DRAWS: first_draw, Focus.BACKWARD: first_backward, Focus.BUFFERS: first_count}
_MARGIN = 30
"""Values that are this many times closer than the finding's differ by something else, such as rounding."""


def can_be_located(seen: Evidence) -> bool:
    return not seen.format_1 and seen.focus is not None and seen.update > 0


def update_in_question(seen: Evidence) -> int:
    """What a script does after a step belongs to the next update."""
    return seen.update + (seen.after_training or seen.cause in ("weight-average", "evaluation", "saved-weights"))


def _origin(graph: Graph, place: int | None, other: Graph) -> Operation | None:
    """A move to another device or dtype leaves the writer as it was, unless the values part only there."""
    operation, shared = None if place is None else graph.operations[place], other.values()
    while operation and operation.copy and (source := next(iter(operation.parents), None)) is not None:
        if operation.made and operation.given[0][1] in shared and operation.made[0] not in shared:
            break
        operation = graph.operations[source]
    return operation


def _places(end: Operation, by_name: bool) -> dict[Hashable, int]:
    """Each held tensor by its shape and its place among those alike."""
    counts: Counter[Hashable] = Counter()
    places: dict[Hashable, int] = {}
    for place, ((name, _), shape) in enumerate(zip(end.given, end.shapes, strict=False)):
        key = name if by_name else "", tuple(shape)
        counts[key] += 1
        places[key, counts[key]] = place
    return places


def _odd_tensor(a: Graph, b: Graph, subject: str | None) -> tuple[int, int] | None:
    """The places of a held tensor and of its counterpart, where one has values that the other side holds nowhere."""
    mine, theirs = a.operations[-1], b.operations[-1]
    shared = {digest for _, digest in mine.given} & {digest for _, digest in theirs.given}
    for by_name in (True, False):
        here, there = _places(mine, by_name), _places(theirs, by_name)
        pairs = [(here[key], there[key]) for key in here if key in there]
        if odd := [(n, m) for n, m in pairs if not shared.issuperset((mine.given[n][1], theirs.given[m][1]))]:
            return min(odd, key=lambda pair: not (subject or "").endswith(mine.given[pair[0]][0]))
    return None


def _by_the_seeds(seen: Evidence, writer: Evidence, mine: Noted, theirs: Noted) -> Evidence:
    """For a starting value that the same call has drawn on both sides."""
    seeds = [writer.facts[each].seed for each in "xy"]
    if seeds[0] != seeds[1] or None in seeds:
        return seen.explained(writer.but(other_seeds=True, rows=[["seed when it was written", *seeds]]))
    firsts = zip(mine.graphs("backward")[:1], theirs.graphs("backward")[:1], strict=False)
    return seen.explained(writer).explained(next((first_draw(*both, seen.sides) for both in firsts), None))


def _of_a_held_tensor(seen: Evidence, a: Graph, b: Graph, mine: Noted, theirs: Noted) -> Evidence | None:
    if not (places := _odd_tensor(a, b, seen.subject)):
        return None
    ends = [graph.operations[-1].parents[place] for graph, place in zip((a, b), places, strict=True)]
    name, (x, y) = a.operations[-1].given[places[0]][0], map(_origin, (a, b), ends, (b, a))
    if not (x or y):
        return None
    writer = graphs.last_writers(f"the gradient of {name}" if seen.focus is Focus.GRADIENTS else name, x, y, seen.sides)
    if seen.focus is Focus.GRADIENTS and any(each and each.name.startswith("dist.") for each in (x, y)):
        seen = seen.but(cause="gradient-sync", pattern="by-hand", subject=name, rows=seen.rows[-1:], alternatives=[])
    if seen.cause == "initial-weights":
        same_draw = seen.pattern == "values" and x and y and x.name == y.name != "copy_" and not writer.rows
        return _by_the_seeds(seen, writer, mine, theirs) if same_draw else seen.explained(writer)
    if ends[0] is None or ends[1] is None:
        return seen.explained(writer)
    origin = first_value(a, b, [ends[0]], [ends[1]], seen.sides, theirs.after)
    says_no_more = origin and (origin.cause == "writer" or (origin.pattern == "extra" and origin.facts["x"] in (x, y)))
    return seen.explained(writer).explained(None if says_no_more else origin)


def _in_a_pass(seen: Evidence, a: Graph, b: Graph, after: int) -> Evidence | None:
    if seen.focus in _SEARCHES:
        return _SEARCHES[seen.focus](a, b, seen.sides)
    ends = ((a.outputs, b.outputs), (a.losses, b.losses))[seen.focus is Focus.LOSS :]
    return next(filter(None, (first_value(a, b, *each, seen.sides, after) for each in ends if all(each))), None)


def _feeds_the_loss(evaluated: Graph, noted: Noted) -> bool:
    """As a target network's or a teacher's outputs do. A trace cannot tell those from an evaluation's."""
    outputs = {digest for place in evaluated.outputs for digest in evaluated.operations[place].made}
    return any(outputs & graph.values() for graph in noted.graphs("backward"))


def _renamed(seen: Evidence, operation: Evidence, a: Graph, mine: Noted) -> Evidence:
    if seen.focus is Focus.EVALUATION and _feeds_the_loss(a, mine):
        return seen.but(
            cause="forward", pattern="second-model", update=seen.update + 1, rows=seen.rows[-1:], subject=None
        )
    if (seen.pattern, operation.pattern) == ("targets", "shapes"):  # The same targets, broadcast.
        distance = relative(*([value] for value in seen.rows[0][1:]))
        return seen.but(cause="loss", pattern="value", distance=distance, alternatives=[], explanations={})
    return seen


def _locate(seen: Evidence, mine: Noted, theirs: Noted, tolerance: float) -> Evidence | None:
    kind = _KINDS.get(seen.focus or Focus.FORWARD, "backward")
    for a, exact in zip(mine.graphs(kind), theirs.graphs(kind), strict=False):
        b = graphs.rounded_to(a, exact, tolerance)
        if kind not in ("backward", "evaluation"):
            if located := _of_a_held_tensor(seen, a, b, mine, theirs):
                return located
        elif operation := _in_a_pass(seen, a, b, theirs.after):
            return _renamed(seen, operation, a, mine).explained(operation)
    return None


def locate(seen: Evidence, mine: Noted, theirs: Noted, exact: bool = True) -> Evidence | None:
    """Past any rounding that cannot account for the finding. Runs that were `exact` may differ in nothing else."""
    tolerance = min(LAST_BITS, seen.distance / _MARGIN) if seen.distance else 1e-6
    searches_values = seen.focus not in (Focus.DRAWS, Focus.BUFFERS) and seen.cause != "initial-weights"
    located = _locate(seen, mine, theirs, tolerance) if searches_values else None
    located = located or (_locate(seen, mine, theirs, 0.0) if exact else None)
    if not located and seen.focus is Focus.BACKWARD:
        passes = zip(mine.graphs("backward")[:1], theirs.graphs("backward")[:1], strict=False)
        return seen.explained(next((cut_by_a_collective(a, b, seen.sides) for a, b in passes), None))
    if not located and seen.focus is Focus.BUFFERS:
        return _locate(seen.but(focus=Focus.WEIGHTS), mine, theirs, tolerance)
    return located
