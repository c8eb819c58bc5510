"""The lines behind a finding of --equivalent, from both sides' values in its update."""

from parity.compare.evidence import Evidence
from parity.compare.values.backward import explain_backward
from parity.compare.values.explaining import Explanation
from parity.compare.values.following import find_parting
from parity.trace.values import Observed

LOCATED = ("forward", "loss", "gradient")
_TOLERANCES = {True: (1e-10, 1e-8, 1e-6), False: (1e-5, 1e-4)}
"""For widened runs, which drift apart as they go, and for runs in float32. In bfloat16, sums tell no values apart."""


def locate(seen: Evidence, a: Observed, b: Observed, widened: bool) -> Evidence | None:
    """At the least tolerance under which the values part by much more than it."""
    for tolerance in _TOLERANCES[widened]:
        if seen.cause == "gradient" or seen.facts.get("same_loss"):
            operation = explain_backward(a, b, tolerance, seen.sides, {seen.subject or ""})
            if operation and (operation.facts["gap"] or 1) > 100 * tolerance:
                return seen.explained(operation)
            continue
        for to_the_loss in (False, True)[seen.cause == "loss" and "forward" not in seen.alternatives :]:
            parting = find_parting(a, b, tolerance, to_the_loss)
            if not (parting and parting.parts):
                continue
            if (parting.gap or 1) > 30 * tolerance:
                operation = Explanation(parting, seen.sides).evidence(weights=False).explanations["operation"]
                return seen.explained(operation)
            break
    return None
