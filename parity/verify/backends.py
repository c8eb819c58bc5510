"""A workload on both backends."""

from parity.compare.result import Result
from parity.launch.devices import copies_fit, count_gpus
from parity.launch.sides import BACKENDS, backend_side
from parity.training.plan import Plan
from parity.verify.duel import judge
from parity.verify.runner import Recorded, Runner
from parity.workloads.recipe import cores


def fit_together(plan: Plan) -> bool:
    """Whether both sides may run at once. It changes no bit, only the time."""
    recipe = plan.recipe
    if recipe.ranks > recipe.devices:
        return False
    if recipe.accelerator == "cuda":
        return count_gpus() >= 2 * recipe.devices
    # Ranks of one thread share cores well, and fill each other's waits. A thread pool that shares cores spins.
    spare_cores = recipe.threads == 1 or 2 * recipe.devices * recipe.threads <= cores()
    return spare_cores and copies_fit(plan, 2)


def record_backends(runner: Runner, plan: Plan, halt: bool) -> list[Recorded]:
    """With `halt`, end the sides once they have diverged from each other."""
    together = fit_together(plan)
    apart = plan.recipe.devices if together and plan.recipe.accelerator == "cuda" else 0
    sides = {name: backend_side(name, plan, runner.peers, n * apart) for n, name in enumerate(BACKENDS)}
    if together:
        return runner.record_together(sides, halt=halt)
    first = runner.record("lightning", sides["lightning"])
    return [first, runner.record("accelerate", sides["accelerate"], against=first if halt else None)]


def compare_backends(runner: Runner, plan: Plan) -> Result:
    first, second = record_backends(runner, plan, halt=True)
    result = judge(runner, first, second, ("lightning", "accelerate"))
    result.extra |= plan.describe()
    return result
