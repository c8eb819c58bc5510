"""A target against its own stored past."""

from dataclasses import replace
from pathlib import Path

from parity.compare.engine import compare, inspect
from parity.compare.result import Result
from parity.console import short
from parity.errors import UsageError
from parity.launch.sides import command_side
from parity.storage import new_run_folder, refuse_used
from parity.trace.baseline import write_baseline
from parity.trace.format import FORMAT
from parity.trace.reader import Trace, open_baseline
from parity.verify.backends import record_backends
from parity.verify.duel import judge, worst_of
from parity.verify.rules import Rules
from parity.verify.runner import Recorded, Runner
from parity.verify.targets import Target

_KEYS = ("baseline", "current")


def _stored(path: Path, target: Target, update: bool) -> list[Trace]:
    """Refuses, before anything runs, a baseline that cannot be used or must not be replaced."""
    if update:
        if path.is_dir():
            raise UsageError(f"--baseline {short(path)} is a folder. A baseline is one file, such as baseline.jsonl.")
        if path.exists() and path.stat().st_size:
            with path.open("rb") as file:
                if FORMAT.encode() not in file.read(4096):
                    raise UsageError(f"{short(path)} is not a baseline, so --update will not replace it.")
        return []
    if not path.exists():
        raise UsageError(f"there is no baseline at {short(path)}. Make it with --update (in pytest, --parity-update).")
    traces = open_baseline(path) if path.is_file() else [Trace.open(path)]
    for trace in traces:
        if problem := inspect(trace)[2]:
            raise UsageError(f"the baseline {short(path)} cannot be used: {problem}")
    if len(traces) != (1 if target.command else 2):
        made, asked = ("a workload", "a command") if target.command else ("a command", "a workload")
        raise UsageError(f"{short(path)} is the baseline of {made}, not of {asked}, or is cut short.")
    return traces


def _record(runner: Runner, target: Target) -> list[Recorded]:
    if target.command:
        return [runner.record("current", command_side(target.command))]
    assert target.plan
    return record_backends(runner, target.plan, halt=False)


def _check(runner: Runner, target: Target, stored: list[Trace]) -> Result:
    results = {}
    for past, now in zip(stored, _record(runner, target), strict=True):
        label = "baseline" if target.command else f"{now.name} baseline"
        past = replace(past, manifest=past.manifest | {"label": label})
        results[f"{now.name} against its baseline"] = judge(runner, Recorded(label, past), now, _KEYS, same_script=True)
    result = worst_of(results)
    if result.verdict == "diverged":
        if setup := result.differences["setup"]:
            changes = "; ".join(f"{name} was {then} and is now {now}" for name, (then, now) in setup.items())
            result.notes.append(
                f"Since the baseline, {changes}. That alone can change last bits: --rtol and --atol allow for it."
            )
        result.notes.append("If the change is intended, record it with --update (in pytest, --parity-update).")
    return result


def _unchanged(path: Path, traces: list[Trace]) -> bool:
    try:
        results = [compare(old, new) for old, new in zip(open_baseline(path), traces, strict=True)]
    except (OSError, ValueError):  # There is none yet, or it is damaged.
        return False
    return all(r.verdict == "identical" and not any(r.differences.values()) and not _lost(r) for r in results)


def _lost(result: Result) -> bool:
    """Whether something was left out of the comparison, such as a metric that is new."""
    return any("not compared" in note for note in result.notes)


def _update(runner: Runner, target: Target, path: Path) -> Result:
    """The verdict is `identical` once the baseline is the run, and `inconclusive` if the run is unfit to be one."""
    traces = [recorded.trace for recorded in _record(runner, target)]
    problems = [problem for trace in traces if (problem := inspect(trace)[2])]
    changed = not problems and not _unchanged(path, traces)
    if changed:
        write_baseline(traces, path)
    stored = traces if problems else open_baseline(path)
    result = compare(stored[0], traces[0], keys=_KEYS, labels=("baseline", traces[0].manifest["label"]))
    result.warnings = [warning for warning in result.warnings if warning.side != "baseline"]
    if problems:
        result.verdict, result.reason = "inconclusive", "\n".join([*problems, "The baseline was left as it was."])
    result.extra["updated"] = changed
    return result


def check_target(target: Target, path: Path, update: bool, out: Path | None, rules: Rules) -> tuple[Result, Path]:
    """The result, and the run folder."""
    refuse_used(out)
    stored, plan = _stored(path, target, update), target.plan
    runner = Runner(new_run_folder(out, "check"), rules)
    result = _update(runner, target, path) if update else _check(runner, target, stored)
    result.extra |= {"baseline": str(path), **(plan.describe() if plan else {})}
    return result, runner.out
