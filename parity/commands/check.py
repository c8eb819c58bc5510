from dataclasses import dataclass
from pathlib import Path

from parity.cli import Flat
from parity.commands.common import TargetOptions, deliver, parse_target
from parity.verify.baselines import check_target
from parity.verify.rules import AllowOptions, EveryOptions, Rules


@dataclass(frozen=True, kw_only=True)
class CheckOptions(TargetOptions):
    """Compare a run with its baseline."""

    baseline: Path
    """The baseline file."""
    update: bool = False
    """Write the baseline from this run, unless the run fails."""
    portable: bool = False
    """With --update: also store the run in float64, so that other hardware needs no tolerance."""
    sparse: Flat[EveryOptions]
    allow: Flat[AllowOptions]


def main(words: list[str]) -> int:
    args, target = parse_target(CheckOptions, words, "parity check")
    rules = Rules(
        args.output.timeout,
        args.tolerance,
        target.max_steps,
        replay=args.allow.untaped(),
        starts=args.starts,
        every=args.sparse.every,
    )
    result, out = check_target(target, args.baseline, args.update, args.output.out, rules, args.portable)
    return deliver(result, out, args.output, ["check", *words])
