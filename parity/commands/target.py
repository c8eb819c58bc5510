"""The options of the verbs that take a workload or a user's command."""

from dataclasses import dataclass
from typing import TypeVar

from parity.cli import Flat, split_at_dashes
from parity.commands.output import ReportOptions
from parity.compare.closeness import Tolerance
from parity.errors import UsageError
from parity.launch.sides import split_command
from parity.verify.rules import StartOptions
from parity.verify.targets import Target
from parity.workload_command import Named, RecipeOptions, parse_with_workload


@dataclass(frozen=True, kw_only=True)
class TargetOptions:
    """A workload runs on both backends. Or leave it out, and put your own command after --."""

    workload: Named[str | None] = None
    recipe: Flat[RecipeOptions]
    starts: Flat[StartOptions]
    tolerance: Flat[Tolerance]
    output: Flat[ReportOptions]


T = TypeVar("T", bound=TargetOptions)


def parse_target(kind: type[T], words: list[str], program: str) -> tuple[T, Target]:
    words, command = split_at_dashes(words)
    args = parse_with_workload(kind, words, program)
    if args.workload and (args.starts.finish or args.starts.inference):
        raise UsageError("--finish and --inference are for your own command. A workload evaluates after --max-steps.")
    return args, Target(args.workload, args.recipe, None if command is None else split_command(command))
