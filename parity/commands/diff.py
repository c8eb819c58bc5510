from dataclasses import dataclass

from parity.cli import Flat, Positional, parse
from parity.commands.output import ReportOptions, deliver
from parity.compare.closeness import Tolerance
from parity.launch.sides import split_command
from parity.storage import new_run_folder
from parity.verify.rules import ReplayOptions, Rules
from parity.verify.scripts import diff_commands


@dataclass(frozen=True)
class Diff:
    """Run two training commands, unmodified, and name the first update at which they differ, and why."""

    command_a: Positional[str]
    """The reference, in quotes. It is split as a shell splits words, and not given to a shell."""
    command_b: Positional[str]
    """The command to hold against it."""
    replay: Flat[ReplayOptions]
    tolerance: Flat[Tolerance]
    output: Flat[ReportOptions]
    max_steps: int | None = None
    """End each script cleanly after this many updates."""
    keep_going: bool = False
    """Let the second run finish even after it has diverged."""


def main(words: list[str]) -> int:
    args = parse(Diff, words, "parity diff")
    rules = Rules(args.output.timeout, args.tolerance, args.max_steps, args.keep_going, args.replay)
    a, b = split_command(args.command_a), split_command(args.command_b)
    out = new_run_folder(args.output.out, "diff")
    return deliver(diff_commands(a, b, out, rules), out, args.output)
