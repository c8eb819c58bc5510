"""A run that resumes from a checkpoint, against the whole run that wrote it."""

from dataclasses import replace

from parity.compare import modes
from parity.compare.allowances import Allowance
from parity.compare.comparators import Comparator
from parity.compare.context import ResumePoint
from parity.compare.engine import compare
from parity.compare.outcome import Outcome, Reach
from parity.compare.resume_point import comes_to_it_again, find_resume_point
from parity.compare.sketches import Tolerance
from parity.errors import UsageError
from parity.launch.sides import Side
from parity.report.result import Result
from parity.storage import remove
from parity.trace.reader import Trace
from parity.verify.answer import Answer
from parity.verify.noise import as_far_as_it_matters, controls_of, over_the_noise, stands_out
from parity.verify.reference import reference
from parity.verify.reruns import locator, repeat, run_again, tell_noise
from parity.verify.rules import Rules
from parity.verify.runner import Recorded, Runner

_RESTORED = ("initial-weights", "data-order", "optimizer-state")
"""What a resume onto another layout is asked about, and equivalence would give back."""


def check_rules(rules: Rules, rev: str | None) -> None:
    if rev or rules.starts.finish or rules.starts.inference:
        raise UsageError("--resumed takes no --rev, --finish or --inference.")
    refused = [f"--allow {each}" for each in rules.replay.allowances if each.cause in _RESTORED]
    if flag := next(iter(refused), None) if rules.replay.equivalent else rules.replay.taped:
        raise UsageError(f"--resumed takes no {flag}: replay would give back what was not restored.")


def compare_resumed(
    whole: Trace,
    resumed: Trace,
    tolerance: Tolerance,
    limit: int | None,
    allowances: list[Allowance],
    labels: tuple[str, str] | None = None,
) -> Outcome:
    point = find_resume_point(whole, resumed)
    if limit and point.update >= limit:
        point.obstacle = f"starts after update {point.update}. Raise --max-steps, which counts as the whole run does"
    return compare(whole, resumed, modes.resumed(point, tolerance, limit), labels, allowances=allowances)


def _tell_noise_apart(outcome: Outcome, whole: Recorded, resumed: Recorded, runner: Runner) -> Outcome:
    """Where only numbers differ, the resumed run must repeat itself from the same checkpoint, or differ by more."""
    if outcome.verdict != "diverged" or runner.rules.starts.no_reruns:
        return outcome
    seen, after = outcome.findings[0], outcome.resumed_after or 0
    if seen.distance is None or seen.cause not in ("forward", "loss", "gradient", "optimizer"):
        return outcome
    again = run_again(
        runner, outcome, "b-again", resumed, replace(runner.config, max_steps=seen.update - after), " again"
    )
    if not (unsteady := repeat(runner, resumed, again, seen, after, numbers_only=True).unsteady):
        return outcome

    def judge(comparator: Comparator, limit: int | None) -> Outcome:
        mode = modes.resumed(find_resume_point(whole.trace, resumed.trace), Tolerance(), limit)
        return compare(whole.trace, resumed.trace, replace(mode, comparator=comparator), allowances=outcome.allowances)

    limit = as_far_as_it_matters(judge, runner.rules.max_steps)[0]
    if (over := over_the_noise(judge, controls_of(runner, resumed, after), limit)[0]).verdict == "diverged":
        stands_out(over, unsteady, outcome.sides[1])
        return over
    tell_noise(outcome, runner, resumed, unsteady, after)
    outcome.note("Nothing differs by much more than that noise. --equivalent asks whether it is the same training.")
    return outcome


def _locate(outcome: Outcome, runs: tuple[Recorded, Recorded], runner: Runner) -> None:
    """Only the first finding, as any other may follow from it."""
    asked, after = outcome.verdict == "diverged" and not runner.rules.starts.no_reruns, outcome.resumed_after or 0
    with locator(outcome.findings[:1] if asked and after else [], runner.out, after) as where:
        for side, run in enumerate(runs) if where.findings else ():
            config = replace(runner.config, max_steps=where.last_update - side * after, operations=where.config(side))
            run_again(runner, outcome, f"{run.name}-operations", run, config, " for its operations")
        where.read(outcome)


def diff_resumed(whole: Side, resumed: Side, runner: Runner) -> Result:
    rules, first = runner.rules, runner.record("a", whole)
    runner.let_read(resumed, first)
    second = runner.record("b", resumed)
    outcome = compare_resumed(first.trace, second.trace, rules.tolerance, rules.max_steps, rules.replay.allowances)
    exact, outcome = outcome, _tell_noise_apart(outcome, first, second, runner)
    if outcome is exact:  # Or the first operation to differ would be the noisy one.
        _locate(outcome, (first, second), runner)
    if any(each.cause == "topology" for each in outcome.findings):
        outcome.note("To resume on another number of ranks, add --equivalent.")
    return Answer(outcome, seconds=(first.seconds, second.seconds)).result()


def _starts_elsewhere(resumed: Recorded, runner: Runner) -> bool:
    assert resumed.side
    config = replace(runner.config, rerun=True, max_steps=1)
    again = runner.record("resumed-again", resumed.side, config, purpose=", to see where it starts now")
    return any(each.cause == "initial-weights" for each in compare(resumed.trace, again.trace).found)


def _taken_up(whole: Recorded, resumed: Recorded, point: ResumePoint, runner: Runner) -> Answer:
    """A whole run that does not repeat itself comes to other weights when it is taped, and saves those.

    The resumed run is then given that checkpoint, in the place of the first.
    """
    assert whole.side and resumed.side
    with reference(runner, "a", whole.side, after=point.update) as taped:
        if comes_to_it_again(whole.trace, taped.first.trace, point):
            return taped.against("b", resumed.side)
    runner.keep_files("a-again")
    with reference(runner, "a-again", whole.side, after=point.update) as taped:
        runner.let_read(resumed.side, taped.first)
        follows, answer = _starts_elsewhere(resumed, runner), taped.against("b", resumed.side)
    remove(runner.out / "work" / "a-again-files")
    label = whole.side.label
    if follows:
        answer.outcome.note(f"{label} does not repeat itself, so the resumed run was given the checkpoint of a rerun.")
    else:
        answer.outcome.doubt(
            f"{label} does not come to the same weights again by update {point.update}, so it cannot be taken up "
            "there. Seed it, and on a GPU add --deterministic.",
            instead=[],
        )
    return answer


def diff_resharded(whole: Side, resumed: Side, runner: Runner) -> Result:
    """On another layout: equivalence between the resumed run and the whole one from its checkpoint on."""
    first = runner.record("whole", whole)
    runner.let_read(resumed, first)
    config = replace(runner.config, rerun=True, max_steps=1)
    second = runner.record("resumed", resumed, config, purpose=", to see where it starts")
    point = find_resume_point(first.trace, second.trace)
    start = compare(first.trace, second.trace, modes.resharded(point))
    if not (start.complete and point.exact):
        return Answer(start).result()
    answer = _taken_up(first, second, point, runner)
    outcome = answer.outcome
    if answer.about.sharpness:
        answer.about.sharpness.comparator_reason = "a run that resumes from a real checkpoint is not widened"
    for lost in start.found:
        outcome.add(lost)
    outcome.leave("the random streams, which cannot be resharded", Reach.RUN)
    return answer.result()
