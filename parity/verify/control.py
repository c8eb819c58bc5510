"""Noise or bug? Runs the sides again up to their first difference, to see if they repeat, and where."""

from parity.compare.comparison import Comparison
from parity.compare.engine import compare
from parity.compare.evidence import Found, Who
from parity.compare.layers import first_layer, first_other_call
from parity.compare.noise import noise
from parity.console import plural, some
from parity.storage import remove
from parity.verify.answer import LUCK
from parity.verify.runner import Recorded, Runner


def _proves_nothing(control: Comparison, found: Found) -> str | None:
    """Why a rerun can show neither that the script repeats itself nor that it does not."""
    again = control.context.runs[1]
    if leftovers := again.trace.manifest.leftovers:
        return f"it read {some(leftovers)}, which its first run had written"
    if failure := again.trace.manifest.failure:
        return f"it {failure}"
    if again.updates < found.update or control.problems:
        return f"it made {plural(again.updates, 'update')}, and did not get there"
    if found.cause != "initial-weights" and any(each.cause == "initial-weights" for each in control.findings):
        return "it began from other weights than its first run"
    return None


def _steps(found: Found, runner: Runner) -> int | None:
    """How far a rerun must go."""
    limit = runner.rules.max_steps
    if not found.update or found.evidence.after_training:
        return limit
    steps = found.update + 1 if found.cause in ("evaluation", "weight-average", "saved-weights") else found.update
    return min(steps, limit or steps)


def _why_not(first: Recorded, runner: Runner) -> str | None:
    if runner.rules.starts.no_reruns:
        return "--no-reruns was given"
    if first.strays:
        return f"{some(first.strays)} changed while it ran, by means that Parity could not undo"
    return None


def follow_up(comparison: Comparison, a: Recorded, b: Recorded, runner: Runner, same_script: bool) -> None:
    """Where only numbers differ, or one script differs from itself in what luck decides, add what reruns show."""
    if comparison.verdict != "diverged" or runner.peers.count > 1:
        return
    found = comparison.findings[0]
    by_luck = same_script and found.cause in (*LUCK, "data-content")
    if found.evidence.distance is None and not by_luck:
        return
    layers_at = None
    if found.cause in ("forward", "gradient") and a.side is not None:
        layers_at = found.update or first_other_call(a.trace, b.trace)
    if layers_at == 1:  # A first start describes the layers of its first update.
        found.layer = first_layer(found, a.trace, b.trace)
    steps, reruns = _steps(found, runner), []
    for first in (b,) if by_luck else (b, a):
        if first.side is None:
            continue
        label, name = first.side.label, f"{first.name}-again-{runner.runs}"
        if reason := _why_not(first, runner):
            comparison.remarks.append(f"{label} was not run again, to see whether it repeats itself: {reason}.")
            return
        purpose = f" again, up to update {found.update}" if found.update else " again"
        finish = runner.rules.starts.finish and steps == runner.rules.max_steps
        again = runner.record(
            name, first.side, purpose=purpose, rerun=True, max_steps=steps, finish=finish, layers_at=layers_at
        )
        remove(runner.out / "work" / name)
        comparison.remarks += again.remarks
        control = compare(first.trace, again.trace, runner.rules.tolerance, labels=("first run", "second run"))
        if reason := _proves_nothing(control, found):
            comparison.remarks.append(f"A rerun of {label} cannot show whether it repeats itself: {reason}.")
            return
        if unsteady := next(
            (f for f in control.findings if f.cause != "run-length" and f.update <= found.update), None
        ):
            side = Who(first.trace.manifest.label, control.context.sides[0].framework)
            comparison.context.findings = [noise(unsteady, side)]
            comparison.doubts.append(
                f"{label} does not repeat itself, so a difference from the other run proves nothing."
            )
            return
        reruns.append(again.trace)
    if layers_at:
        found.layer = first_layer(found, *reversed(reruns))
    found.repeating = len(reruns)
