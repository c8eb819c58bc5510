"""A run that resumes from a checkpoint, against the whole run that wrote it."""

from dataclasses import replace

from parity.compare.allowances import Allowance
from parity.compare.closeness import Tolerance
from parity.compare.comparison import Comparison
from parity.compare.depth import EveryCause
from parity.compare.engine import compare
from parity.compare.noise import noise
from parity.compare.pairing.joining import AfterJoin, find_join
from parity.errors import UsageError
from parity.launch.sides import Side
from parity.report.result import Result
from parity.trace.reader import Trace
from parity.verify.answer import Answer
from parity.verify.rules import Rules
from parity.verify.runner import Recorded, Runner


def check_rules(rules: Rules, rev: str | None) -> None:
    if rev or rules.starts.finish or rules.starts.inference:
        raise UsageError("--resumed takes no --rev, --finish or --inference.")
    if rules.replay.taped and not rules.replay.equivalent:
        raise UsageError(f"--resumed takes no {rules.replay.taped}: a tape would give back what was not restored.")


def compare_resumed(
    whole: Trace,
    resumed: Trace,
    tolerance: Tolerance,
    limit: int | None,
    allowances: list[Allowance],
    labels: tuple[str, str] | None = None,
) -> Comparison:
    join = find_join(whole, resumed)
    if limit and join.update >= limit:
        join.obstacle = f"starts after update {join.update}. Raise --max-steps, which counts as the whole run does"
    pairing = AfterJoin(limit=limit, join=join)
    return compare(whole, resumed, tolerance, pairing, EveryCause(), labels, allowances=allowances)


def _tell_noise(comparison: Comparison, resumed: Recorded, runner: Runner) -> None:
    """Where only numbers differ, the resumed run must repeat itself from the same checkpoint."""
    found = comparison.findings[0] if comparison.verdict == "diverged" else None
    if not (found and found.evidence.distance is not None and resumed.side) or runner.rules.starts.no_reruns:
        return
    if resumed.strays or found.cause not in ("forward", "loss", "gradient", "optimizer"):
        return
    steps = found.update - comparison.context.joined
    again = runner.record(
        "b-again", resumed.side, replace(runner.config, rerun=True, max_steps=steps), purpose=" again"
    )
    comparison.remarks += again.remarks
    control = compare(resumed.trace, again.trace, runner.rules.tolerance, labels=("first run", "second run"))
    if unsteady := next((each for each in control.findings if each.evidence.distance is not None), None):
        unsteady.update += comparison.context.joined
        comparison.context.findings = [noise(unsteady, found.sides[1])]
        comparison.doubts.append(f"{found.sides[1]} does not repeat itself, so a difference proves nothing.")


def diff_resumed(whole: Side, resumed: Side, runner: Runner) -> Result:
    rules, first = runner.rules, runner.record("a", whole)
    runner.let_read(resumed, first)
    second = runner.record("b", resumed)
    comparison = compare_resumed(first.trace, second.trace, rules.tolerance, rules.max_steps, rules.replay.allowances)
    comparison.seconds = first.seconds, second.seconds
    _tell_noise(comparison, second, runner)
    result = Answer(comparison).result()
    if any(finding.cause == "topology" for finding in result.findings):
        result.notes.append("To resume on another number of ranks, add --equivalent.")
    return result
