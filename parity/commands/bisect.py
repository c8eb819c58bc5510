from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from parity.cli import Flat
from parity.commands.output import deliver
from parity.commands.target import TargetOptions, parse_target
from parity.errors import UsageError
from parity.packages.environments import build_environment
from parity.packages.releases import published
from parity.storage import new_run_folder, refuse_used
from parity.verify.rules import ReplayOptions, Rules
from parity.verify.runner import Runner
from parity.verify.upgrades import Search


@dataclass(frozen=True, kw_only=True)
class Bisect(TargetOptions):
    """Search a package's releases for the first whose run differs from the good one."""

    package: str
    """The package's name on the index."""
    good: str
    """A release that gives the numbers that you want."""
    bad: str
    """A later release that does not."""
    replay: Flat[ReplayOptions]


def main(words: list[str]) -> int:
    args, target = parse_target(Bisect, words, "parity bisect")
    try:
        good, bad = Version(args.good), Version(args.bad)
    except InvalidVersion as error:
        raise UsageError(f"--good and --bad take versions such as 2.1.4. {error}.") from None
    if good >= bad:
        raise UsageError(f"--good {good} must be older than --bad {bad}.")
    rules = Rules(args.output.timeout, args.tolerance, target.max_steps, replay=args.replay)
    refuse_used(args.output.out)
    target.prepare()
    releases = [good, *(version for version in published(args.package) if good < version < bad), bad]
    for end in (good, bad):  # Refuse an end that cannot be installed before anything runs.
        build_environment([f"{args.package}=={end}"], target.interpreter)
    runner = Runner(new_run_folder(args.output.out, "bisect"), rules)
    return deliver(Search(runner, target, args.package).run(releases), runner.out, args.output)
