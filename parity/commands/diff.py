from dataclasses import dataclass
from pathlib import Path

from parity.cli import Flat, Positional, parse
from parity.commands.common import ReportOptions, deliver
from parity.compare.sketches import Tolerance
from parity.verify.rules import EveryOptions, ReplayOptions, Rules, StartOptions
from parity.verify.scripts import diff_commands


@dataclass(frozen=True, kw_only=True)
class DiffOptions:
    """Run two training commands, unmodified, and name the first update at which they differ, and why."""

    command_a: Positional[str]
    """The reference, in quotes. It is split as a shell splits words, and not given to a shell."""
    command_b: Positional[str | None] = None
    """The command to hold against it. With --rev it may be left out."""
    resumed: bool = False
    """The second command resumes from a checkpoint that the first writes. List all that it does not restore."""
    rev: str | None = None
    """Run the first command as this commit has it, and hold the working tree against that."""
    cwd_a: Path | None = None
    """The first command's working directory."""
    cwd_b: Path | None = None
    """The second command's working directory."""
    max_steps: int | None = None
    """End each script cleanly after this many updates."""
    keep_going: bool = False
    """Let the second run finish even after it has diverged."""
    sparse: Flat[EveryOptions]
    starts: Flat[StartOptions]
    replay: Flat[ReplayOptions]
    tolerance: Flat[Tolerance]
    output: Flat[ReportOptions]


def main(words: list[str]) -> int:
    args = parse(DiffOptions, words, "parity diff")
    rules = Rules(
        args.output.timeout,
        args.tolerance,
        args.max_steps,
        args.keep_going,
        args.replay,
        args.starts,
        args.sparse.every,
    )
    commands, folders = (args.command_a, args.command_b), (args.cwd_a, args.cwd_b)
    result, out = diff_commands(commands, folders, args.rev, args.output.out, rules, args.resumed)
    commits = {args.rev: result.sides["a"]["commit"]} if args.rev else None
    return deliver(result, out, args.output, ["diff", *words], commits)
