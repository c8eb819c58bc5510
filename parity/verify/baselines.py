"""A target against its own stored past."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from parity.compare.comparison import Comparison
from parity.compare.context import differences
from parity.compare.engine import compare
from parity.compare.warnings import inspect
from parity.console import short
from parity.errors import UsageError
from parity.launch.sides import command_side
from parity.report.conclusion import conclude
from parity.report.result import Result
from parity.storage import new_run_folder, refuse_used
from parity.trace.baseline import write_baseline
from parity.trace.format import FORMAT, VERSION
from parity.trace.reader import Trace, open_baseline
from parity.verify.answer import worst_of
from parity.verify.backends import record_backends
from parity.verify.duel import judge
from parity.verify.rules import Rules
from parity.verify.runner import Recorded, Runner
from parity.verify.targets import Target

_BASELINE = re.compile(rb'\A(\xef\xbb\xbf)?(<<<<<<<.*\n)?\{"crc":.*"format":"%s".*"parts":\{' % FORMAT.encode())
_KEYS = ("baseline", "current")


def _stored(path: Path, target: Target, update: bool) -> list[Trace]:
    """Refuses, before anything runs, a baseline that cannot be used or must not be replaced."""
    if update:
        if path.is_dir():
            raise UsageError(f"--baseline {short(path)} is a folder. A baseline is one file, such as baseline.jsonl.")
        if not (path.exists() and path.stat().st_size):
            return []
        with path.open("rb") as file:
            if not _BASELINE.search(file.read(1 << 20)):
                raise UsageError(f"{short(path)} is not a baseline, so --update will not replace it.")
        try:
            return open_baseline(path)
        except UsageError:  # A damaged one may be replaced.
            return []
    if not path.exists():
        raise UsageError(f"there is no baseline at {short(path)}. Make it with --update (in pytest, --parity-update).")
    traces = open_baseline(path) if path.is_file() else [Trace.open(path)]
    for trace in traces:
        if problem := inspect(trace).problem:
            raise UsageError(f"the baseline {short(path)} cannot be used: {problem}")
    if len(traces) != (1 if target.command else 2):
        made, asked = ("a workload", "a command") if target.command else ("a command", "a workload")
        raise UsageError(f"{short(path)} is the baseline of {made}, not of {asked}, or is cut short.")
    return traces


def _limit(trace: Trace) -> int | None:
    """The --max-steps that a baseline was made with. Format 1 does not say, but shows it."""
    if trace.manifest.version > 1:
        return trace.manifest.max_steps
    run = inspect(trace).run
    return run.updates if run.stopped else None


def _as_it_was_made(stored: Trace, target: Target, rules: Rules) -> Rules:
    """What the caller has left unsaid of how far to run comes from the baseline."""
    manifest = stored.manifest
    if target.workload:
        given = re.search(r"--max-steps[= ](\d+)", " ".join(manifest.command))
        if given and target.recipe.max_steps is None:
            target.recipe = replace(target.recipe, max_steps=int(given[1]))
        return rules
    limit = rules.max_steps or _limit(stored)
    finish = rules.starts.finish or (manifest.finish and limit == manifest.max_steps)
    starts = replace(rules.starts, finish=finish, inference=rules.starts.inference or manifest.inference)
    return replace(rules, max_steps=limit, starts=starts)


def _record(runner: Runner, target: Target, version: int = VERSION) -> list[Recorded]:
    if target.command:
        return [runner.record("current", command_side(target.command), like_format=version)]
    assert target.training
    return record_backends(runner, target.training, halt=False)


def _check(runner: Runner, target: Target, stored: list[Trace]) -> Result:
    results = {}
    runner.commands.append(stored[0].manifest.command)
    shorter = runner.rules.max_steps not in (None, _limit(stored[0])) and not runner.rules.starts.finish
    for past, now in zip(stored, _record(runner, target, stored[0].manifest.version), strict=True):
        label = "baseline" if target.command else f"{now.name} baseline"
        answer = judge(
            runner,
            Recorded(label, past.amended(label=label)),
            now,
            same_script=True,
            limit=runner.rules.max_steps if shorter else None,
        )
        results[f"{now.name} against its baseline"] = answer.result(_KEYS)
    result = worst_of(results)
    if result.verdict == "diverged":
        if setup := result.differences["setup"]:
            changes = "; ".join(f"{name} was {then} and is now {now}" for name, (then, now) in setup.items())
            result.notes.append(
                f"Since the baseline, {changes}. That alone can change last bits: --rtol and --atol allow for it."
            )
        result.notes.append("If the change is intended, record it with --update (in pytest, --parity-update).")
    return result


def _says_the_same(comparison: Comparison) -> bool:
    """Not if something was left out of the comparison, such as a metric that is new."""
    context = comparison.context
    other_context = context.setup_differences() or differences(*(run.versions for run in context.runs))
    left_out = any(unseen.one_sided for unseen in context.unseen.values())
    old, new = (run.trace.manifest for run in context.runs)
    same_reach = (old.finish, old.inference) == (new.finish, new.inference)
    return comparison.verdict == "identical" and same_reach and not other_context and not left_out


def _unchanged(path: Path, traces: list[Trace]) -> bool:
    try:
        return all(_says_the_same(compare(old, new)) for old, new in zip(open_baseline(path), traces, strict=True))
    except (OSError, ValueError):  # There is none yet, or it is damaged.
        return False


def _update(runner: Runner, target: Target, path: Path) -> Result:
    """The verdict is `identical` once the baseline is the run, and `inconclusive` if the run is unfit to be one."""
    traces = [recorded.trace for recorded in _record(runner, target)]
    problems = [problem for trace in traces if (problem := inspect(trace).problem)]
    changed = not problems and not _unchanged(path, traces)
    if changed:
        write_baseline(traces, path)
    stored = traces if problems else open_baseline(path)
    comparison = compare(stored[0], traces[0], labels=("baseline", traces[0].manifest.label))
    comparison.warnings = [found for found in comparison.warnings if found.sides[0] == comparison.context.sides[1]]
    if problems:
        comparison.doubts += [*problems, "The baseline was left as it was."]
    result = conclude(comparison, _KEYS)
    result.about.updated = changed
    return result


def check_target(target: Target, path: Path, update: bool, out: Path | None, rules: Rules) -> tuple[Result, Path]:
    """The result, and the run folder."""
    refuse_used(out)
    stored = _stored(path, target, update)
    with suppress(UsageError):  # Only a baseline that is about to be replaced can be damaged here.
        rules = _as_it_was_made(stored[0], target, rules) if stored else rules
    rules.check()
    target.prepare()
    runner = Runner(new_run_folder(out, "check"), rules)
    result = _update(runner, target, path) if update else _check(runner, target, stored)
    result.about.baseline, result.about.workload = str(path), target.facts
    return result, runner.out
