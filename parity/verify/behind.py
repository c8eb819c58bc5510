"""Where the first difference may be harmless, goes on to ask whether the runs are equivalent."""

from dataclasses import replace

from parity.compare import modes
from parity.compare.causes import by_layout
from parity.compare.engine import compare
from parity.compare.evidence import Evidence
from parity.compare.explainers.operations import update_in_question
from parity.compare.outcome import Outcome
from parity.compare.runs import Run
from parity.compare.sketches import LAST_BITS, Tolerance
from parity.console import say
from parity.launch.sides import Side
from parity.report.result import Result
from parity.trace.format import REAL_UPDATES
from parity.verify.reference import reference
from parity.verify.rules import ReplayOptions
from parity.verify.runner import Runner
from parity.verify.taped import DEFAULT_UPDATES

_ROUNDING = {False: 1e-3, True: 0.1}
"""The widest first gap that is taken to be rounding's, in full precision and in low. It only decides what is asked."""


def _in_low_precision(run: Run) -> bool:
    first = next(run.updates_of(run.first.number), None) if run.first else None
    passes = [*(first.micro if first else ()), *run.early_evaluations, *run.evaluations]
    halves = any("float16" in tensor.layout for rank in run.ranks.values() for tensor in rank.tensors)
    return halves or any(each.autocast for each in passes) or run.setup.get("TF32", "off") != "off"


def may_be_harmless(outcome: Outcome) -> bool:
    """Whether other last bits, shapes or noise could be all that the first difference shows."""
    if not (outcome.complete and outcome.findings):
        return False
    seen = outcome.findings[0]
    if seen.cause == "nondeterminism":
        return seen.distance is not None
    if outcome.verdict != "diverged":
        return False
    if by_layout(seen):
        return True
    if seen.distance is None:
        return False
    # A large gap in the outputs may begin with a small one further up.
    limit, more = _ROUNDING[any(map(_in_low_precision, outcome.runs))], seen.explanations.values()
    if any(each.distance is not None and each.distance < limit for each in (seen, *more)):
        return True
    # The tensor that differs most may be all rounding error, which a tolerance allows for.
    outcome = seen.facts.get("in_full", outcome)  # Under --every, only the reruns show it.
    (a, b), seen = (run.trace for run in outcome.runs), outcome.events(Evidence)[0]
    within = compare(
        a, b, modes.plain(Tolerance(limit), None if seen.after_training else update_in_question(seen) or None)
    )
    return all((each.cause, each.update) != (seen.cause, seen.update) for each in within.found)


def runner_behind(outcome: Outcome, runner: Runner) -> Runner | None:
    """For the question of equivalence, if that is worth asking."""
    rules = runner.rules
    if rules.starts.no_reruns or rules.replay.taped or runner.peers.count > 1 or not may_be_harmless(outcome):
        return None
    say("The first difference may be harmless. Looking behind it, as --equivalent does (--no-reruns skips this)")
    options = ReplayOptions(equivalent=True)
    if not rules.starts.inference:
        updates = DEFAULT_UPDATES + outcome.findings[0].update - 1
        options = replace(options, allow=rules.replay.allow, replay_updates=updates)
    return runner.under(replace(rules, tolerance=Tolerance(), replay=options), "behind")


def reaching(behind: Result, seen: Evidence) -> Result:
    """A pass says nothing of a first difference that lies in what it has not covered."""
    first = seen.facts["first"] if seen.cause == "nondeterminism" else seen
    if not (covered := behind.coverage):
        return behind
    unjudged = {"evaluation": not covered.examples, "saved-weights": not covered.files}
    cut_short = first.after_training and behind.about.replayed and "--replay-" in str(behind.about.replayed.unchecked)
    last_bits = first.distance is not None and first.distance < LAST_BITS
    if behind.updates < first.update or unjudged.get(first.cause) or cut_short:
        reason = "The runs are equivalent as far as they were judged, but the first difference lies outside that."
    elif first.update > REAL_UPDATES and seen is first and not last_bits and first.cause != "evaluation":
        reason = (
            f"In float64 the runs agree, so it comes of their real types, which are judged for {REAL_UPDATES} updates."
        )
    else:
        return behind
    return replace(behind, verdict="inconclusive", reason=reason, coverage=None)


def look_behind(
    outcome: Outcome, a: Side, b: Side, runner: Runner, keys: tuple[str, str] = ("a", "b"), prefix: str = ""
) -> Result | None:
    """No start of it stands for a run of the user's, and its failure cannot hide the first verdict."""
    with outcome.explaining():
        if again := runner_behind(outcome, runner):
            with reference(again, prefix + keys[0], a, throwaway=True) as first:
                return reaching(first.against(prefix + keys[1], b, throwaway=True).result(keys), outcome.findings[0])
    return None
