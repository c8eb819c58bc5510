"""A workload on both backends."""

from parity.report.result import Result
from parity.seam import BACKENDS, Training
from parity.verify.duel import judge
from parity.verify.runner import Recorded, Runner


def record_backends(runner: Runner, training: Training, halt: bool) -> list[Recorded]:
    """With `halt`, end the sides once they have diverged from each other."""
    together = training.two_fit_together()
    apart = training.devices if together and training.facts.accelerator == "cuda" else 0
    sides = {name: training.side(name, runner.peers, n * apart) for n, name in enumerate(BACKENDS)}
    if together:
        return runner.record_together(sides, halt=halt)
    first = runner.record("lightning", sides["lightning"])
    return [first, runner.record("accelerate", sides["accelerate"], against=first if halt else None)]


def compare_backends(runner: Runner, training: Training) -> Result:
    first, second = record_backends(runner, training, halt=True)
    result = judge(runner, first, second).result(BACKENDS)
    result.about.workload = training.facts
    return result
