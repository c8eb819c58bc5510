"""Equivalence: judge widened runs, hold each against its real start, and use the noise floor where that cannot tell."""

from pathlib import Path

from parity.compare.planning.replay import UNMATCHED
from parity.compare.precision import allowed_error, check_precision, far_from_widened
from parity.compare.runs import Run
from parity.launch.sides import Side
from parity.verify.answer import Answer
from parity.verify.measured import ByNoiseFloor, Judged, Widened
from parity.verify.runner import Recorded, Runner

_FLOAT32, _SMALL, _DRIFTED = 1e-7, 3e-6, 1e-7
"""Gaps that float32 cannot hold, or that a few of its roundings make, and the drift at which kinks begin to show."""


def _fails(run: Recorded) -> str | None:
    read = Run(run.trace).read_to_the_end()
    problem = read.problem() or (None if read.updates else "makes no update")
    problem = problem or (f"reaches NaN or infinity at update {read.not_finite}" if read.not_finite else None)
    return problem and f"when widened, {read.tell(problem)}"


def _unsettled(judged: Judged) -> str | None:
    """Why the update at which widened runs part needs another look, on the same weights."""
    outcome, free = judged.outcome, judged.free_running
    if not (free and free.parted and outcome.complete) or outcome.obstacle:
        return None
    if not outcome.found:
        return f"the widened runs {'have drifted apart' if free.drifted else 'part'} at update {free.parted}"
    there = {(each.cause, each.pattern) for each in outcome.found if each.update == free.parted}
    causes, gap = {cause for cause, _ in there}, f"the gap of {free.gap:.1g} at update {free.parted}"
    if not (free.gap and there):
        return None
    if ("optimizer", "step") in there:
        return f"{gap} lies in the step alone, where an optimizer may magnify rounding"
    mine, theirs = free.rounded
    if free.gap < _SMALL and (odd := [(mine | theirs)[value] for value in sorted(mine.keys() ^ theirs.keys())]):
        line = next((f" at {line}" for line in odd if line), "")
        return f"{gap} is that of a value which one side has rounded before torch gets it{line}"
    # numpy prepares data in float32, and torch's clipping adds 1e-6 to the norm.
    if free.gap < (_SMALL if free.parted > 1 or causes & {"data-content", "clipping"} else _FLOAT32):
        return f"{gap} is no larger than float32's rounding"
    if free.parted > 1 and ("gradient" in causes or free.sensitivity > _DRIFTED):
        return f"{gap} may come from a value that rounding has pushed across a kink"
    return None


class Equivalence:
    """A first run, held against others. Each way to judge them is begun when it is first needed."""

    def __init__(self, runner: Runner, name: str, side: Side, tape: Path, throwaway: bool) -> None:
        self._runner, self._name, self._side, self._tape, self._throwaway = runner, name, side, tape, throwaway
        self._widened = Widened(runner, name, side, tape, throwaway)
        self._floors: dict[bool, ByNoiseFloor] = {}
        self._failure = _fails(self._widened.first)
        self.first = self._floor(widens=False).first if self._failure else self._widened.first

    def _floor(self, widens: bool) -> ByNoiseFloor:
        if widens not in self._floors:
            name = f"{self._name}-{'taped' if widens else 'narrow'}"
            (folder := self._tape / name).mkdir(0o700)
            self._floors[widens] = ByNoiseFloor(self._runner, name, self._side, folder, self._throwaway, widens=widens)
        return self._floors[widens]

    def _by_the_floor(self, name: str, side: Side, widens: bool, why: str) -> tuple[Answer, Recorded]:
        answer, alone = self._floor(widens).judge(f"{name}-{'taped' if widens else 'narrow'}", side, self._throwaway)
        if answer.about.sharpness:
            answer.about.sharpness.comparator_reason = why
        else:
            answer.outcome.note(f"The widened runs could not judge, since {why.rstrip('.')}.")
        return answer, alone

    def judge(self, name: str, side: Side, throwaway: bool) -> tuple[Answer, Recorded]:
        """Also returns the side as it ran by itself."""
        alone = None if self._failure else self._widened.watch(name, side, throwaway)
        if alone is None or _fails(alone):
            return self._by_the_floor(name, side, False, self._failure or str(alone and _fails(alone)))
        judged = self._widened.settle(name, alone)
        if failure := _fails(judged.second) or self._made_by_widening(name, judged):
            return self._by_the_floor(name, side, False, failure)
        unpaired = judged.outcome.reason and (judged.outcome.obstacle or "").startswith(UNMATCHED)
        if unpaired and (by_outputs := self._widened.by_outputs(name, alone)):
            return by_outputs, alone
        answer = self._look_again(name, side, judged)
        if answer.outcome.passed and (why := self._hold_to_real_runs(name, judged, answer)):
            return self._by_the_floor(name, side, False, why)
        return answer, alone

    def _look_again(self, name: str, side: Side, judged: Judged) -> Answer:
        if not (judged.free_running and (why := _unsettled(judged))):
            return self._widened.located(name, judged)
        floor, outcome, update = self._floor(widens=True), judged.outcome, judged.free_running.parted or 0
        if floor.steps >= update and not _fails(floor.first):
            return self._by_the_floor(name, side, True, why)[0]
        reason = f"{why}, and the copy of the weights did not reach that far (--replay-size)"
        if not judged.free_running.drifted:
            outcome.doubt(f"Parity cannot tell: {reason}.", instead=[])
        outcome.leave(f"all evaluation, saved files and metrics, and the updates after {update}: {reason}")
        return judged.answer

    def _made_by_widening(self, name: str, judged: Judged) -> str | None:
        """A script may catch an error that float64 gives it, or take another branch for that type."""
        outcome = judged.outcome
        if outcome.verdict != "diverged" or not judged.free_running:
            return None
        seen = outcome.findings[0]
        if seen.cause == "run-length":
            updates, shorter = seen.facts["updates"], self.first if seen.side == outcome.sides[0] else judged.second
            goes_on = self._widened.real_updates(f"{name}-longer", shorter, updates + 1) > updates
            return f"when widened, {seen.side} ends early" if goes_on else None
        if seen.update == 1 and seen.pattern == "global-batch" and seen.distance is not None:
            sides = far_from_widened(self._widened.real_starts(name, judged), judged.free_running.gap)
            return next((f"{outcome.sides[side]} gives other outputs when it is widened" for side in sides), None)
        return None

    def _hold_to_real_runs(self, name: str, judged: Judged, answer: Answer) -> str | None:
        """Returns why the widened runs do not stand for the real ones, if they do not."""
        assert judged.counterparts and answer.about.sharpness
        outcome, starts = answer.outcome, self._widened.real_starts(name, judged)
        for start in starts:
            if problem := start.run.problem():
                outcome.doubt(f"In its real types, {start.run.tell(problem)}")
        if not outcome.passed:
            return None
        check_precision(outcome, starts, judged.counterparts)
        if outcome.passed and all(start.far for start in starts):
            return "both scripts give quite other outputs when they are widened"
        if all("outputs" in start.errors and not start.unlike for start in starts):
            answer.about.sharpness.real_errors = [start.errors["outputs"] for start in starts]
            limits = (allowed_error(own, other, "outputs") for own, other in (starts, starts[::-1]))
            answer.about.sharpness.real_error_limits = list(limits)
        return None
