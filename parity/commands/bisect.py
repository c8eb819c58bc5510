import sys
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from parity.cli import Flat
from parity.commands.common import TargetOptions, deliver, parse_target
from parity.errors import UsageError
from parity.launch.sides import OUT, split_command
from parity.packages.environments import build_environment
from parity.packages.indexes import published
from parity.storage import new_run_folder, refuse_used
from parity.verify.bisection import Commits, History, Releases, Search
from parity.verify.revisions import Repository
from parity.verify.rules import ReplayOptions, Rules
from parity.verify.runner import Runner
from parity.verify.targets import Target
from parity.workload_command import BUILT_IN, standalone_words


@dataclass(frozen=True, kw_only=True)
class BisectOptions(TargetOptions):
    """Search your commits, or a package's releases, for the first whose run differs from the good one, or crashes."""

    package: str | None = None
    """The package's name on the index. Without it, --good and --bad are commits."""
    good: str
    """A commit or release that gives the numbers that you want."""
    bad: str
    """A later one that does not."""
    replay: Flat[ReplayOptions]


def _releases(args: BisectOptions, package: str, target: Target) -> tuple[History, list[str]]:
    try:
        good, bad = Version(args.good), Version(args.bad)
    except InvalidVersion as error:
        raise UsageError(f"--good and --bad take versions such as 2.1.4. {error}.") from None
    if good >= bad:
        raise UsageError(f"--good {good} must be older than --bad {bad}.")
    target.prepare()
    releases = [
        good,
        *(version for version in published(package, good.local or bad.local) if good < version < bad),
        bad,
    ]
    for end in (good, bad):  # Refuse an end that cannot be installed before anything runs.
        build_environment([f"{package}=={end}"], target.interpreter)
    return Releases(target, package), list(map(str, releases))


def _commits(args: BisectOptions, target: Target) -> tuple[History, list[str]]:
    if target.workload in BUILT_IN:
        raise UsageError(
            f"{target.workload} has no commits of yours: give --package, or a workload or command of your own."
        )
    command = target.command
    if command is None:  # One backend serves, as only the workload changes.
        words = standalone_words("accelerate", str(target.workload), target.recipe)
        command = split_command([sys.executable, *words, f"--out={OUT}/run", "--timeout=1e9"])
    repository = Repository(command)
    return Commits(repository, command), repository.history(*map(repository.commit, (args.good, args.bad)))


def main(words: list[str]) -> int:
    args, target = parse_target(BisectOptions, words, "parity bisect")
    rules = Rules(args.output.timeout, args.tolerance, target.max_steps, replay=args.replay, starts=args.starts)
    rules.check()
    refuse_used(args.output.out)
    history, points = _releases(args, args.package, target) if args.package else _commits(args, target)
    runner = Runner(new_run_folder(args.output.out, "bisect"), rules)
    # The good end, then the bad end and each halving.
    runner.plan(1 + (1 + max(0, len(points) - 2).bit_length()) * (rules.starts_to_pass - 1))
    result = Search(runner, history).run(points)
    result.about.workload = target.facts
    return deliver(result, runner.out, args.output, ["bisect", *words], {args.good: points[0], args.bad: points[-1]})
