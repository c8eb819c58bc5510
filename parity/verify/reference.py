"""A reference run, held against others, plainly or from a tape."""

from collections.abc import Iterator
from contextlib import contextmanager

from parity.compare import modes
from parity.compare.engine import compare
from parity.launch.sides import Side
from parity.storage import remove
from parity.verify.answer import Answer
from parity.verify.equivalence import Equivalence
from parity.verify.following import Predictions
from parity.verify.measured import ByNoiseFloor
from parity.verify.narrowing import narrow
from parity.verify.not_finite import explain_not_finite
from parity.verify.replay import Replay
from parity.verify.reruns import follow_up
from parity.verify.rounding import suggest_a_tolerance
from parity.verify.runner import Recorded, Runner
from parity.verify.taped import Taped


def judge(
    runner: Runner, a: Recorded, b: Recorded, same_script: bool = False, control: bool = True, limit: int | None = None
) -> Answer:
    tolerance, allowances = runner.rules.tolerance, runner.rules.replay.allowances
    outcome = compare(a.trace, b.trace, modes.plain(tolerance, limit), allowances=allowances)
    if control:
        outcome = follow_up(outcome, *narrow(outcome, a, b, runner), runner, same_script, limit)
        explain_not_finite(outcome, (a, b), runner)
    if not tolerance:
        suggest_a_tolerance(outcome)
    return Answer(outcome, seconds=(a.seconds, b.seconds))


class Reference:
    """A side that has been recorded once."""

    def __init__(self, runner: Runner, first: Recorded, tape: Taped | Equivalence | Predictions | None) -> None:
        self.runner, self.first, self.tape = runner, first, tape
        self.latest: Recorded | None = None
        """The last side that was held against it, as it ran by itself."""

    def against(
        self,
        name: str,
        side: Side,
        same_script: bool = False,
        control: bool = True,
        halt: bool = True,
        throwaway: bool = False,
    ) -> Answer:
        if self.tape:
            answer, self.latest = self.tape.judge(name, side, throwaway)
            if control:
                explain_not_finite(answer.outcome, (self.first, self.latest), self.runner)
            return answer
        self.latest = self.runner.record(name, side, against=self.first if halt else None, throwaway=throwaway)
        return judge(self.runner, self.first, self.latest, same_script, control)


@contextmanager
def reference(runner: Runner, name: str, side: Side, throwaway: bool = False, after: int = 0) -> Iterator[Reference]:
    options, folder = runner.rules.replay, runner.out / f"tape-{name}"
    if not options.taped:
        yield Reference(runner, runner.record(name, side, throwaway=throwaway), None)
        return
    if runner.rules.starts.inference:
        predictions = Predictions(runner, name, side, throwaway)
        yield Reference(runner, predictions.first, predictions)
        return
    folder.mkdir(0o700)
    try:
        tape: Taped | Equivalence
        if after:  # A resumed run loads what a real run has saved, so neither can be widened.
            tape = ByNoiseFloor(runner, name, side, folder, throwaway, after)
        else:
            tape = (Equivalence if options.equivalent else Replay)(runner, name, side, folder, throwaway)
        yield Reference(runner, tape.first, tape)
    finally:
        if not options.keep_tape:
            remove(folder)
