"""Finds the operation behind a difference, and each side's line, from what reruns have noted."""

from parity.compare.closeness import relative
from parity.compare.evidence import Evidence, Focus, Found
from parity.compare.operations.graphs import first_backward, first_count, first_draw, first_value
from parity.compare.operations.patterns import OtherShapes
from parity.compare.operations.writers import last_writer
from parity.compare.pairing.pair import Pair
from parity.compare.stages.loss import OtherLoss, OtherTargets
from parity.trace.operations import Noted


def update_in_question(found: Found) -> int:
    """What a script does after a step belongs to the next update."""
    return found.update + (found.evidence.after_training or found.cause in ("weight-average", "evaluation"))


def _first_operation(found: Found, pair: Pair, mine: Noted, theirs: Noted) -> Evidence | None:
    focus, sides = found.evidence.focus, found.sides
    if focus in (Focus.WEIGHTS, Focus.GRADIENTS):
        return last_writer(found, pair, mine, theirs)
    graphs = (each.evaluation() if focus is Focus.EVALUATION else each.backward() for each in (mine, theirs))
    for a, b in zip(*graphs, strict=False):
        if focus is Focus.DRAWS:
            evidence = first_draw(a, b, sides)
        elif focus is Focus.BACKWARD:
            evidence = first_backward(a, b, sides)
        elif focus is Focus.BUFFERS:
            evidence = first_count(a, b, sides)
        else:
            evidence = first_value(a, b, sides, from_outputs=focus is not Focus.LOSS)
        if evidence:
            return evidence
    return None


def locate(found: Found, pair: Pair, mine: Noted, theirs: Noted) -> None:
    found.operation, seen = _first_operation(found, pair, mine, theirs), found.evidence
    if isinstance(seen, OtherTargets) and isinstance(found.operation, OtherShapes):  # The same targets, broadcast.
        distance = relative(*([value] for value in seen.rows[0][1:]))
        found.evidence, found.circumstances = OtherLoss(seen.micro, True, rows=seen.rows, distance=distance), None
