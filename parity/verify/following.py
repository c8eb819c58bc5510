"""Starts scripts so that their models' values can be followed: for --equivalent --inference, and to find a line."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from parity.compare.comparators import Comparator
from parity.compare.engine import compare
from parity.compare.modes import Mode
from parity.compare.outcome import Outcome, Reach
from parity.compare.pairing import RankWithRank
from parity.compare.runs import Run
from parity.compare.values.training import LOCATED, locate
from parity.launch.sides import Side
from parity.record.config import RecordConfig, ValuesConfig
from parity.report.result import About
from parity.storage import remove
from parity.trace.values import Observed
from parity.verify.answer import Answer
from parity.verify.implementations import Implementations
from parity.verify.runner import Recorded, Runner

_MOST_CALLS, _MOST_TOKENS = 16, 128


def observe(
    runner: Runner, name: str, side: Side, config: RecordConfig, purpose: str = "", throwaway: bool = False
) -> tuple[Recorded, Observed]:
    assert config.values
    with TemporaryDirectory(prefix=".values-", dir=runner.out.absolute()) as folder:
        config = replace(config, values=replace(config.values, folder=folder), layers_at=None)
        recorded = runner.record(name, side, config, purpose=purpose, throwaway=throwaway)
        observed = Observed.read(Path(folder))
    if config.rerun:
        remove(runner.out / "work" / name)
        problem = Run(recorded.trace, side.label).read_to_the_end().problem()
        observed.failure = observed.failure or (problem and _briefly(problem, recorded))
    return recorded, observed


def _briefly(problem: str, recorded: Recorded) -> str:
    error = recorded.trace.manifest.error
    return f"fails with {error}" if error else problem.partition("\n")[0].rstrip(".:")


def training_config(update: int) -> ValuesConfig:
    return ValuesConfig(calls=list(range(_MOST_CALLS)), tokens=_MOST_TOKENS, update=update)


def vouched(a: Recorded, b: Recorded) -> Outcome:
    """No stage is judged on these traces. They only show that both scripts ran to their ends, and were seen whole."""
    return compare(a.trace, b.trace, Mode(RankWithRank(), Comparator(), [], explainers=()))


def locate_findings(outcome: Outcome, start: Callable[[int, int, ValuesConfig], Observed], widened: bool) -> None:
    """In training. `start` runs a side as it ran before, up to an update."""
    findings = [each for each in outcome.findings if each.cause in LOCATED and each.update]
    if outcome.verdict != "diverged" or not findings:
        return
    update = findings[0].update
    with outcome.explaining():
        a, b = (start(side, update, training_config(update)) for side in (0, 1))
        for cause in (each.cause for each in findings if each.update == update and a.values and b.values):
            outcome.explain(cause, lambda seen: locate(seen, a, b, widened))


class Predictions:
    """A script that only predicts, held against others."""

    def __init__(self, runner: Runner, name: str, side: Side, throwaway: bool = False) -> None:
        self._runner = runner
        self.first, self._real = self._first_start(name, side, throwaway)

    def _first_start(self, name: str, side: Side, throwaway: bool) -> tuple[Recorded, Observed]:
        config = replace(self._runner.config, values=ValuesConfig())
        return observe(self._runner, name, side, config, throwaway=throwaway)

    def judge(self, name: str, side: Side, throwaway: bool = False) -> tuple[Answer, Recorded]:
        """Also returns the side as it ran by itself."""
        runner, (second, real) = self._runner, self._first_start(name, side, throwaway)
        outcome = vouched(self.first, second)

        def start(number: int, values: ValuesConfig) -> Observed:
            first, config = (self.first, second)[number], replace(runner.config, values=values, rerun=True)
            assert first.side
            purpose = " in float64" if values.widen else " again"
            recorded, observed = observe(runner, f"{first.name}-again-{runner.runs}", first.side, config, purpose)
            for remark in recorded.remarks:
                outcome.note(remark)
            return observed

        about, reals = About(), [self._real, real]
        if outcome.complete or any(run.trace.manifest.status == "finished" and not run.ranks for run in outcome.runs):
            about.comparator = Implementations(outcome, outcome.sides, start).judge(reals).comparator
        outcome.leave("what the scripts make of their models' outputs", Reach.RUN)
        return Answer(outcome, about, (self.first.seconds, second.seconds)), second
