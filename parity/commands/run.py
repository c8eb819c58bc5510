from dataclasses import dataclass, replace
from pathlib import Path

from parity.cli import Flat, Positional, parse
from parity.commands.output import ReportOptions, deliver
from parity.compare.numbers import Tolerance
from parity.console import say
from parity.errors import UsageError
from parity.launch.nodes import NodeOptions, Peers
from parity.storage import new_run_folder, refuse_used
from parity.training.journal import Journal, Position
from parity.training.options import SavingOptions
from parity.training.plan import Plan
from parity.training.planning import headline, make_plan
from parity.verify.backends import compare_backends
from parity.verify.rules import Rules
from parity.verify.runner import Runner
from parity.workloads.options import RecipeOptions, Workload


@dataclass(frozen=True)
class Run:
    """Train a workload on Lightning and on Accelerate, and compare every update on every rank."""

    workload: Positional[Workload]
    recipe: Flat[RecipeOptions]
    saving: Flat[SavingOptions]
    nodes: Flat[NodeOptions]
    tolerance: Flat[Tolerance]
    output: Flat[ReportOptions]
    keep_going: bool = False
    """Finish both runs even after they have diverged."""


def main(words: list[str]) -> int:
    args = parse(Run, words, "parity run")
    if args.saving.save_prefix:
        raise UsageError("--save-prefix is for one backend alone. Here each side keeps its checkpoints under --out.")

    def settle() -> Plan:
        refuse_used(args.output.out)
        plan = make_plan(args.workload, args.recipe, args.saving, args.nodes.nnodes)
        out = str(new_run_folder(args.output.out, "run"))
        return replace(plan, out=out, checkpoints=out if args.saving.save_steps else None, export=True)

    with Peers.meet(args.nodes, args.output.timeout) as peers:
        plan = peers.same_plan(settle, args.workload, args.recipe)
        say(headline(plan))
        rules = Rules(args.output.timeout, args.tolerance, keep_going=args.keep_going)
        total = None if plan.start else Journal(plan, Position()).last_update
        result = compare_backends(Runner(Path(plan.out), rules, peers, total), plan)
        if plan.fallback:
            result.notes.append(f"This is the offline preset, since Parity {plan.fallback}. --data takes a local copy.")
        return deliver(result, Path(plan.out) if peers.leads else None, args.output)
