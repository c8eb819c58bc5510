"""A workload on both backends."""

from parity.record.config import RecordConfig
from parity.report.result import Result
from parity.verify.reference import judge
from parity.verify.runner import Recorded, Runner
from parity.workload_command import BACKENDS, Training


def record_backends(
    runner: Runner, training: Training, halt: bool, config: RecordConfig, suffix: str = "", purpose: str = ""
) -> list[Recorded]:
    """With `halt`, end the sides once they have diverged from each other."""
    sides = {name + suffix: training.side(name, runner.peers) for name in BACKENDS}
    if training.two_fit_together():
        return runner.record_together(sides, config, halt=halt, purpose=purpose)
    names = list(sides)
    first = runner.record(names[0], sides[names[0]], config, purpose=purpose)
    return [first, runner.record(names[1], sides[names[1]], config, first if halt else None, purpose)]


def compare_backends(runner: Runner, training: Training) -> Result:
    runner.plan(len(BACKENDS))
    first, second = record_backends(runner, training, halt=True, config=runner.rules.config)
    result = judge(runner, first, second).result(BACKENDS)
    result.about.workload = training.facts
    return result
