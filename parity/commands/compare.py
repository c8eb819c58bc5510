from dataclasses import dataclass
from pathlib import Path

from parity.cli import Flat, Positional, parse
from parity.commands.common import ReportOptions, deliver
from parity.compare.sketches import Tolerance
from parity.storage import new_run_folder, refuse_used
from parity.verify.rules import AllowOptions
from parity.verify.stored import compare_stored


@dataclass(frozen=True)
class CompareOptions:
    """Compare two stored traces or baselines. Nothing is run."""

    trace_a: Positional[Path]
    trace_b: Positional[Path]
    tolerance: Flat[Tolerance]
    output: Flat[ReportOptions]
    allow: Flat[AllowOptions]
    max_steps: int | None = None
    """Compare only so many updates from the start."""
    resumed: bool = False
    """The second run resumed from a checkpoint of the first. List all that it did not restore."""


def main(words: list[str]) -> int:
    args = parse(CompareOptions, words, "parity compare")
    refuse_used(args.output.out)
    result = compare_stored(args.trace_a, args.trace_b, args.tolerance, args.max_steps, args.allow, args.resumed)
    return deliver(result, new_run_folder(args.output.out, "compare"), args.output, ["compare", *words])
