"""Starts scripts so that their models' values can be followed: for --equivalent --inference, and to find a line."""

from dataclasses import replace
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from parity.compare.comparators import Comparator
from parity.compare.engine import compare
from parity.compare.modes import Mode
from parity.compare.outcome import Reach
from parity.compare.pairing import RankWithRank
from parity.compare.runs import Run
from parity.launch.sides import Side
from parity.record.config import RecordConfig, ValuesConfig
from parity.report.result import About
from parity.storage import remove
from parity.trace.values import Observed
from parity.verify.answer import Answer
from parity.verify.implementations import Implementations
from parity.verify.runner import Recorded, Runner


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


def first_start(runner: Runner, name: str, side: Side, throwaway: bool = False) -> tuple[Recorded, Observed]:
    """A script that only predicts, as it is."""
    return observe(runner, name, side, replace(runner.config, values=ValuesConfig()), throwaway=throwaway)


def judge_predictions(runner: Runner, a: tuple[Recorded, Observed], b: tuple[Recorded, Observed]) -> Answer:
    firsts, numbers = (a[0], b[0]), count(1)
    # No stage is judged on these traces. They vouch that both scripts ran to their ends, and were seen whole.
    outcome = compare(a[0].trace, b[0].trace, Mode(RankWithRank(), Comparator(), [], explainers=()))

    def start(side: int, values: ValuesConfig) -> Observed:
        first, config = firsts[side], replace(runner.config, values=values, rerun=True)
        assert first.side
        purpose = " in float64" if values.widen else " again"
        recorded, observed = observe(runner, f"{first.name}-again-{next(numbers)}", first.side, config, purpose)
        for remark in recorded.remarks:
            outcome.note(remark)
        return observed

    about = About()
    if outcome.complete:
        about.comparator = Implementations(outcome, outcome.sides, start).judge([a[1], b[1]]).comparator
    outcome.leave("what the scripts make of their models' outputs", Reach.RUN)
    return Answer(outcome, about, (a[0].seconds, b[0].seconds))
