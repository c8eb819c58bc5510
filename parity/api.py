"""The Python API, which docs/python.md describes. Each function does what the verb of its name does."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from parity.cli import Flat
from parity.compare.sketches import Tolerance
from parity.launch.sides import is_program, split_command, split_words
from parity.report import terminal
from parity.report.files import write_reports
from parity.report.result import Result
from parity.verify.baselines import check_target
from parity.verify.rules import AllowOptions, ReplayOptions, Rules, StartOptions
from parity.verify.scripts import diff_commands
from parity.verify.stored import compare_stored
from parity.verify.targets import Target
from parity.workload_command import Named, RecipeOptions, is_reference, parse_with_workload

StrPath: TypeAlias = str | os.PathLike[str]
CommandLine: TypeAlias = str | Sequence[StrPath]


@dataclass(frozen=True)
class _Chosen:
    workload: Named[str]
    recipe: Flat[RecipeOptions]


def _path(path: StrPath | None) -> Path | None:
    return None if path is None else Path(path).absolute()


def _allowed(allow: str | Sequence[str]) -> AllowOptions:
    return AllowOptions((allow,) if isinstance(allow, str) else tuple(allow))


def _published(result: Result) -> Result:
    result.extra = result.about.to_json()
    return result


def diff(
    a: CommandLine,
    b: CommandLine | None = None,
    *,
    max_steps: int | None = None,
    replay: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    timeout: float = Rules.timeout,
    cwd: StrPath | None = None,
    out: StrPath | None = None,
    rev: str | None = None,
    cwd_a: StrPath | None = None,
    cwd_b: StrPath | None = None,
    finish: bool = False,
    inference: bool = False,
    shared: Sequence[StrPath] = (),
    reruns: bool = True,
    equivalent: bool = False,
    resumed: bool = False,
    allow: str | Sequence[str] = (),
    deterministic: bool = False,
    every: int | None = None,
) -> Result:
    """Run two training commands, or one at a commit and in the working tree, and compare them."""
    starts = StartOptions(finish, inference, tuple(map(Path, shared)), deterministic, no_reruns=not reruns)
    options = ReplayOptions(replay, equivalent=equivalent, allow=_allowed(allow).allow)
    rules = Rules(timeout, Tolerance(rtol, atol), max_steps, replay=options, starts=starts, every=every)
    result, folder = diff_commands((a, b), (_path(cwd_a or cwd), _path(cwd_b or cwd)), rev, _path(out), rules, resumed)
    write_reports(result, folder)
    return _published(result)


def check(
    target: CommandLine,
    baseline: StrPath,
    *,
    update: bool = False,
    max_steps: int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    timeout: float = Rules.timeout,
    cwd: StrPath | None = None,
    out: StrPath | None = None,
    finish: bool = False,
    inference: bool = False,
    shared: Sequence[StrPath] = (),
    reruns: bool = True,
    allow: str | Sequence[str] = (),
    deterministic: bool = False,
    portable: bool = False,
    every: int | None = None,
) -> Result:
    """Compare a command, or a workload with its options, with its baseline. With `update`, write the baseline."""
    words = split_words(target)
    if words and is_reference(words[0]) and not is_program(words[0], _path(cwd)):
        limit = [] if max_steps is None else [f"--max-steps={max_steps}"]
        if cwd and ".py" in words[0]:
            words[0] = os.path.join(cwd, words[0])
        chosen = Target(words[0], parse_with_workload(_Chosen, words + limit, words[0]).recipe)
    else:
        chosen = Target(command=split_command(target, _path(cwd)))
    starts = StartOptions(finish, inference, tuple(map(Path, shared)), deterministic, no_reruns=not reruns)
    rules = Rules(
        timeout,
        Tolerance(rtol, atol),
        max_steps if chosen.command else None,
        replay=_allowed(allow).untaped(),
        starts=starts,
        every=every,
    )
    result, folder = check_target(chosen, Path(baseline), update, _path(out), rules, portable)
    write_reports(result, folder)
    return _published(result)


def compare_traces(
    a: StrPath,
    b: StrPath,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    max_steps: int | None = None,
    resumed: bool = False,
    allow: str | Sequence[str] = (),
) -> Result:
    """Compare two stored traces or baselines. Nothing is run or written."""
    return _published(compare_stored(Path(a), Path(b), Tolerance(rtol, atol), max_steps, _allowed(allow), resumed))


def require(result: Result) -> Result:
    """Raise AssertionError with the findings, unless the verdict is `identical`, `close` or `equivalent`."""
    __tracebackhide__ = True
    if not result.passed:
        raise AssertionError(terminal.render(result))
    return result
