"""Any two commands, compared."""

from pathlib import Path

from parity.errors import UsageError
from parity.launch.sides import CommandLine, Side, command_side, split_command, told_apart
from parity.report.result import Result
from parity.storage import new_run_folder, refuse_used
from parity.verify.answer import suggest
from parity.verify.behind import look_behind
from parity.verify.reference import reference
from parity.verify.resuming import check_rules, diff_resharded, diff_resumed
from parity.verify.revisions import Repository
from parity.verify.rules import Rules
from parity.verify.runner import Runner


def diff_sides(first: Side, second: Side, runner: Runner, same_script: bool, throwaway: bool = False) -> Result:
    """One after the other: users' scripts may want the same port, files or GPU."""
    runner.commands.append(second.words)
    with reference(runner, "a", first, throwaway) as recorded:
        answer = recorded.against("b", second, same_script)
    answer.behind = look_behind(answer.outcome, first, second, runner)
    return suggest(answer.result())


def diff_commands(
    lines: tuple[CommandLine, CommandLine | None],
    folders: tuple[Path | None, Path | None],
    rev: str | None,
    out: Path | None,
    rules: Rules,
    resumed: bool = False,
) -> tuple[Result, Path]:
    """The result, and the run folder. With `rev`, the first runs at that commit, and the second in the working tree."""
    if rev is None and lines[1] is None:
        raise UsageError("give two commands, or one with --rev COMMIT.")
    cwd_a, cwd_b = (folder and folder.absolute() for folder in folders)
    a = split_command(lines[0], cwd_a)
    b = split_command(lines[0], cwd_b or cwd_a) if lines[1] is None else split_command(lines[1], cwd_b)
    rules.check()
    if resumed and (rules.every or 1) > 1:
        raise UsageError("--resumed looks for the checkpoint's weights in each update, and does not go with --every.")
    if resumed:
        check_rules(rules, rev)
    refuse_used(out)
    if rev is None:
        runner = Runner(new_run_folder(out, "diff"), rules)
        runner.plan(rules.starts_to_pass)
        first, second = told_apart(command_side(a), command_side(b))
        if resumed:
            return (diff_resharded if rules.replay.equivalent else diff_resumed)(first, second, runner), runner.out
        return diff_sides(first, second, runner, a == b), runner.out
    repository = Repository(a)
    commit, second = repository.commit(rev), Repository(b).working_tree(b)
    runner = Runner(new_run_folder(out, "diff"), rules)
    runner.plan(rules.starts_to_pass)
    with repository.at(commit, rev[:40], a, runner.out) as first:
        return diff_sides(first, second, runner, a == b, throwaway=True), runner.out
