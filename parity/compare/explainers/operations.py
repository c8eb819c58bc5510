"""The operation behind a difference, from what reruns have noted: in a graph, or whatever last wrote a tensor."""

from parity.compare.evidence import Evidence, Focus
from parity.compare.explainers import graphs
from parity.compare.matching import match_tensors
from parity.compare.runs import Rank
from parity.compare.sketches import relative
from parity.trace.operations import Noted


def can_be_located(seen: Evidence) -> bool:
    return not seen.format_1 and seen.focus is not None and seen.update > 0


def update_in_question(seen: Evidence) -> int:
    """What a script does after a step belongs to the next update."""
    return seen.update + (seen.after_training or seen.cause in ("weight-average", "evaluation"))


def _last_writer(seen: Evidence, a: Rank, b: Rank, mine: Noted, theirs: Noted) -> Evidence | None:
    """Of a weight or a gradient, outside backward and the optimizer."""
    sides, gradients, tensors = seen.sides, seen.focus is Focus.GRADIENTS, match_tensors(a.tensors, b.tensors)
    writers = [each.gradients if gradients else each.weights for each in (mine.writers(), theirs.writers())]
    numbers = [n for n in tensors if not (seen.cause == "weight-average" and n in a.trained)]
    alike = None
    for number in [n for n in numbers if seen.subject in (a.name(n), a.tensors[n].name)] or numbers:
        x, y = writers[0].get(number), writers[1].get(tensors[number])
        name = f"the gradient of {a.name(number)}" if gradients else a.name(number)
        if x and y:
            rows = graphs.other_arguments(x, y) if x.name == y.name else []
            if rows or x.name != y.name:
                return graphs.two_sided("other-writers", x, y, sides).but(subject=name, rows=rows)
            alike = alike or graphs.two_sided("writers", x, y, sides).but(subject=name)
        elif (x or y) and seen.cause != "initial-weights":
            return graphs.one_sided("writes-alone", (x, y), not x, sides).but(subject=name)
    if alike is None or seen.cause != "initial-weights" or alike.facts["x"].name == "copy_":
        return alike
    seeds = [alike.facts[each].seed for each in "xy"]
    if seeds[0] != seeds[1] or None in seeds:
        return alike.but(pattern="other-seeds", rows=[["seed when it was written", *seeds]])
    firsts = zip(mine.backward()[:1], theirs.backward()[:1], strict=False)
    return next(filter(None, (graphs.first_draw(*both, sides) for both in firsts)), alike)


def _in_the_graphs(seen: Evidence, mine: Noted, theirs: Noted) -> Evidence | None:
    searches = {
        Focus.DRAWS: graphs.first_draw,
        Focus.BACKWARD: graphs.first_backward,
        Focus.BUFFERS: graphs.first_count,
    }
    both = (each.evaluation() if seen.focus is Focus.EVALUATION else each.backward() for each in (mine, theirs))
    for a, b in zip(*both, strict=False):
        if seen.focus in searches:
            operation = searches[seen.focus](a, b, seen.sides)
        else:
            operation = graphs.first_value(a, b, seen.sides, from_outputs=seen.focus is not Focus.LOSS)
        if operation:
            return operation
    return None


def locate(seen: Evidence, a: Rank, b: Rank, mine: Noted, theirs: Noted) -> Evidence:
    """`a` and `b` are the finding's rank in the two reruns."""
    if seen.focus in (Focus.WEIGHTS, Focus.GRADIENTS):
        return seen.explained(_last_writer(seen, a, b, mine, theirs))
    operation = _in_the_graphs(seen, mine, theirs)
    if operation and (seen.pattern, operation.pattern) == ("targets", "shapes"):  # The same targets, broadcast.
        distance = relative(*([value] for value in seen.rows[0][1:]))
        seen = seen.but(cause="loss", pattern="value", distance=distance, alternatives=[], explanations={})
    return seen.explained(operation)
