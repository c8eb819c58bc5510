from dataclasses import dataclass, field

from parity.cli import Flat, split_at_dashes
from parity.commands.common import TargetOptions, deliver, parse_target
from parity.errors import UsageError
from parity.packages.environments import build_environment
from parity.storage import new_run_folder, refuse_used
from parity.verify.rules import ReplayOptions, Rules
from parity.verify.runner import Runner
from parity.verify.upgrades import upgrade
from parity.workload_command import is_reference


@dataclass(frozen=True, kw_only=True)
class UpgradeOptions(TargetOptions):
    """Run a target under two sets of packages. Your own environment is never changed."""

    old: list[str] = field(default_factory=list)
    """Requirements such as lightning==2.1.4. Default: the current environment."""
    new: list[str] = field(default_factory=list)
    """Requirements such as lightning==2.2.0. Default: the current environment."""
    replay: Flat[ReplayOptions]
    keep_going: bool = False
    """Let the new run finish even after it has diverged."""


def _regroup(words: list[str]) -> list[str]:
    """Lift the workload out of a list of requirements, and join the lists of a flag that is repeated."""
    own, command = split_at_dashes(words)
    groups: dict[str, list[str]] = {"": [], "--old": [], "--new": []}
    current = ""
    for word in own:
        name, _, value = word.partition("=")
        if name in ("--old", "--new"):
            current = name
            groups[name] += [value] if value else []
        elif current and is_reference(word):
            groups[""].insert(0, word)
        else:
            current = "" if word.startswith("-") else current
            groups[current].append(word)
    own = groups.pop("") + [word for name, specs in groups.items() if specs for word in (name, *specs)]
    return own if command is None else [*own, "--", *command]


def main(words: list[str]) -> int:
    args, target = parse_target(UpgradeOptions, _regroup(words), "parity upgrade")
    if not args.old and not args.new:
        raise UsageError("give --old, --new or both, as in: --old lightning==2.5.6")
    # A workload's grid compares each run twice, so none may be ended early.
    rules = Rules(
        args.output.timeout,
        args.tolerance,
        target.max_steps,
        args.keep_going or not target.command,
        args.replay,
        args.starts,
    )
    rules.check()
    refuse_used(args.output.out)
    target.prepare()
    old, new = (build_environment(specs, target.interpreter) for specs in (args.old, args.new))
    runner = Runner(new_run_folder(args.output.out, "upgrade"), rules)
    return deliver(upgrade(runner, target, old, new), runner.out, args.output, ["upgrade", *words])
