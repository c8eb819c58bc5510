from dataclasses import dataclass, replace

from parity.cli import Flat
from parity.commands.common import ReportOptions, deliver
from parity.compare.sketches import Tolerance
from parity.console import say
from parity.errors import UsageError
from parity.launch.nodes import NodeOptions, Peers
from parity.verify.backends import compare_backends
from parity.verify.rules import Rules, StartOptions
from parity.verify.runner import Runner
from parity.workload_command import Named, RecipeOptions, SavingOptions, Training, parse_with_workload


@dataclass(frozen=True)
class RunOptions:
    """Train a workload on Lightning and on Accelerate, and compare every update on every rank."""

    workload: Named[str]
    recipe: Flat[RecipeOptions]
    saving: Flat[SavingOptions]
    nodes: Flat[NodeOptions]
    tolerance: Flat[Tolerance]
    output: Flat[ReportOptions]
    no_reruns: bool = False
    """Start each backend only once, even where a second start would tell noise from a real difference."""
    keep_going: bool = False
    """Finish both runs even after they have diverged."""


def main(words: list[str]) -> int:
    args = parse_with_workload(RunOptions, words, "parity run")
    if args.saving.save_prefix:
        raise UsageError("--save-prefix is for one backend alone. Here each side keeps its checkpoints under --out.")

    with Peers.meet(args.nodes, args.output.timeout) as peers:
        training, out = Training.agree(peers, args.workload, args.recipe, args.saving, args.output.out)
        say(training.headline)
        rules = Rules(
            args.output.timeout,
            args.tolerance,
            keep_going=args.keep_going,
            starts=StartOptions(no_reruns=args.no_reruns),
        )
        result = compare_backends(Runner(out, rules, peers, training.updates), training)
        result.notes.extend(training.notes)
        output = args.output if peers.leads else replace(args.output, markdown=None)  # Each machine would append it.
        return deliver(result, out if peers.leads else None, output, ["run", *words])
