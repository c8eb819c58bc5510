"""Finds the operation behind a difference, and each side's line, from what reruns have noted."""

from parity.compare.evidence import Evidence, Focus, Found
from parity.compare.operations.graphs import first_backward, first_draw, first_value
from parity.compare.operations.writers import last_writer
from parity.compare.pairing.pair import Pair
from parity.trace.operations import Noted


def update_in_question(found: Found) -> int:
    """What a script does after a step belongs to the next update."""
    return found.update + (found.evidence.after_training or found.cause == "weight-average")


def first_operation(found: Found, pair: Pair, mine: Noted, theirs: Noted) -> Evidence | None:
    focus, sides = found.evidence.focus, found.sides
    if focus in (Focus.WEIGHTS, Focus.GRADIENTS):
        return last_writer(found, pair, mine, theirs)
    for a, b in zip(mine.backward(), theirs.backward(), strict=False):
        if focus is Focus.DRAWS:
            evidence = first_draw(a, b, sides)
        elif focus is Focus.BACKWARD:
            evidence = first_backward(a, b, sides)
        else:
            evidence = first_value(a, b, sides, from_outputs=focus is Focus.FORWARD)
        if evidence:
            return evidence
    return None
