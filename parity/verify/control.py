"""Noise or bug? Runs the sides again up to their first difference, to see if they repeat, and where."""

from dataclasses import replace

from parity.compare.comparison import Comparison
from parity.compare.engine import compare
from parity.compare.evidence import Found, Who
from parity.compare.layers import first_layer, first_other_call
from parity.compare.noise import noise
from parity.console import plural, some
from parity.record.config import OperationsConfig
from parity.storage import remove
from parity.trace.reader import Trace
from parity.verify.answer import LUCK
from parity.verify.locating import Locator, locator, shows_again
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


def _again(
    first: Recorded, found: Found, runner: Runner, layers_at: int | None, operations: OperationsConfig | None = None
) -> Recorded:
    assert first.side
    name, steps = f"{first.name}-again-{runner.runs}", _steps(found, runner)
    purpose = f" again, up to update {found.update}" if found.update else " again"
    finish = runner.rules.starts.finish and steps == runner.rules.max_steps
    config = replace(
        runner.config, rerun=True, max_steps=steps, finish=finish, layers_at=layers_at, operations=operations
    )
    again = runner.record(name, first.side, config, purpose=purpose)
    remove(runner.out / "work" / name)
    return again


def _control(first: Recorded, again: Recorded, found: Found, runner: Runner) -> tuple[str | None, Found | None]:
    """Why the rerun proves nothing, or else where it first differs from the first run."""
    control = compare(first.trace, again.trace, runner.rules.tolerance, labels=("first run", "second run"))
    unsteady = (each for each in control.findings if each.cause != "run-length" and each.update <= found.update)
    return _proves_nothing(control, found), next(unsteady, None)


def _repeat(comparison: Comparison, firsts: dict[int, Recorded], runner: Runner, where: Locator) -> None:
    found, (a, b) = comparison.findings[0], comparison.context.runs
    layers_at = None
    if found.cause in ("forward", "gradient") and len(firsts) == 2:
        layers_at = found.update or first_other_call(a.trace, b.trace)
    if layers_at == 1:  # A first start describes the layers of its first update.
        found.layer = first_layer(found, a.trace, b.trace)
    reruns: list[Trace] = []
    for side, first in firsts.items():
        assert first.side
        label = first.side.label
        if reason := _why_not(first, runner):
            comparison.remarks.append(f"{label} was not run again, to see whether it repeats itself: {reason}.")
            return
        again = _again(first, found, runner, layers_at, where.config(side))
        reason, unsteady = _control(first, again, found, runner)
        if where.findings and (reason or unsteady):  # Watching each operation switches some fast paths off.
            where.findings = []
            comparison.remarks += again.remarks
            again = _again(first, found, runner, layers_at)
            reason, unsteady = _control(first, again, found, runner)
        comparison.remarks += again.remarks
        if reason:
            comparison.remarks.append(f"A rerun of {label} cannot show whether it repeats itself: {reason}.")
            return
        if unsteady:
            who = Who(first.trace.manifest.label, unsteady.sides[0].framework)
            comparison.context.findings = [noise(unsteady, who)]
            comparison.doubts.append(
                f"{label} does not repeat itself, so a difference from the other run proves nothing."
            )
            return
        reruns.insert(0, again.trace)
    if layers_at:
        found.layer = first_layer(found, *reruns)
    if where.findings:
        where.read(compare(reruns[0], reruns[1]))
    found.repeating = len(reruns)


def _only_locate(comparison: Comparison, a: Recorded, b: Recorded, runner: Runner, where: Locator) -> None:
    """The scripts need not repeat themselves for this, as long as the same finding shows."""
    if not where.findings or _why_not(a, runner) or _why_not(b, runner):
        return
    reruns = [_again(first, where.findings[0], runner, 1, where.config(side)) for side, first in enumerate((a, b))]
    comparison.remarks += [remark for again in reruns for remark in again.remarks]
    again = compare(reruns[0].trace, reruns[1].trace, runner.rules.tolerance, allowances=comparison.context.allowances)
    where.read(again, shows_again(again))


def follow_up(comparison: Comparison, a: Recorded, b: Recorded, runner: Runner, same_script: bool) -> None:
    """Add what reruns show: whether each side repeats itself, and the layer and operation that differ."""
    if comparison.verdict != "diverged" or runner.peers.count > 1:
        return
    found = comparison.findings[0]
    by_luck = same_script and found.cause in (*LUCK, "data-content")
    firsts = {side: first for side, first in ((1, b), (0, a)) if first.side and (side or not by_luck)}
    with locator([found] if len(firsts) == 2 else [], runner.out) as where:
        if by_luck or found.evidence.distance is not None:
            _repeat(comparison, firsts, runner, where)
        else:
            _only_locate(comparison, a, b, runner, where)
