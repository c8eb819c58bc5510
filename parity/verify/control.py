"""Noise or bug? Runs the sides again up to their first difference, to see if they repeat, and where."""

from parity.compare.comparison import Comparison
from parity.compare.engine import compare
from parity.compare.evidence import Found, Who
from parity.compare.layers import first_layer
from parity.compare.noise import noise
from parity.storage import remove
from parity.verify.answer import LUCK
from parity.verify.runner import Recorded, Runner


def _noise(first: Recorded, again: Recorded, limit: int, runner: Runner) -> Found | None:
    control = compare(first.trace, again.trace, runner.rules.tolerance, labels=("first run", "second run"))
    found = next((f for f in control.findings if f.cause != "run-length" and f.update <= limit), None)
    side = control.context.sides[0]
    return found and noise(found, Who(first.trace.manifest.label, side.framework))


def follow_up(comparison: Comparison, a: Recorded, b: Recorded, runner: Runner, same_script: bool) -> None:
    """Where only numbers differ, or one script differs from itself in what luck decides, add what reruns show."""
    if comparison.verdict != "diverged" or runner.peers.count > 1:
        return
    found = comparison.findings[0]
    by_luck = same_script and found.cause in (*LUCK, "data-content")
    if found.evidence.distance is None and not by_luck:
        return
    by_layer = found.cause in ("forward", "gradient") and a.side is not None
    steps = found.update
    if found.cause in ("evaluation", "saved-weights") or found.evidence.after_training:
        steps += 1  # These show only if the script is let go past the update.
    steps = min(steps, runner.rules.max_steps or steps)
    reruns = []
    for first in (b,) if by_luck else (b, a):
        if first.side is None:
            continue
        name = f"{first.name}-again-{runner.runs}"
        purpose = f" again, up to update {found.update}"
        again = runner.record(
            name, first.side, max_steps=steps, layers_at=found.update if by_layer else None, purpose=purpose
        )
        remove(runner.out / "work" / name)
        if again.failed:
            comparison.remarks.append(f"{first.side.label} could not be run again: it {again.trace.manifest.failure}")
            return
        if unsteady := _noise(first, again, found.update, runner):
            comparison.context.findings = [unsteady]
            comparison.doubts.append(
                f"{first.side.label} does not repeat itself, so a difference from the other run proves nothing."
            )
            return
        reruns.append(again.trace)
    if by_layer:
        found.layer = first_layer(found, *reversed(reruns))
    found.repeating = len(reruns)
