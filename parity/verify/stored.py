"""Two stored traces or baselines."""

from pathlib import Path

from parity.compare import modes
from parity.compare.engine import compare
from parity.compare.sketches import Tolerance
from parity.console import short
from parity.errors import UsageError
from parity.report.conclusion import conclude
from parity.report.result import Result
from parity.trace.reader import MANIFEST, Trace, open_baseline
from parity.verify.answer import worst_of
from parity.verify.resuming import compare_resumed
from parity.verify.rounding import suggest_a_tolerance
from parity.verify.rules import AllowOptions
from parity.workload_command import BACKENDS


def _traces(path: Path) -> list[Trace]:
    return open_baseline(path) if path.is_file() and path.name != MANIFEST else [Trace.open(path)]


def _lacks_a_backend(traces: list[Trace]) -> bool:
    first = traces[0].manifest
    of_a_workload = first.label == BACKENDS[0] and first.command[:2] == ["python", "-m"]
    return first.parts is not None and of_a_workload and len(traces) < len(BACKENDS)


def compare_stored(
    path_a: Path,
    path_b: Path,
    tolerance: Tolerance,
    max_steps: int | None = None,
    allow: AllowOptions | None = None,
    resumed: bool = False,
) -> Result:
    """Two baselines of a workload are compared backend by backend. One trace is held against its own backend's."""
    if max_steps is not None and max_steps < 1:
        raise UsageError(f"--max-steps must be at least 1, not {max_steps}.")
    allowances = allow.untaped().allowances if allow else []
    mine, theirs = _traces(path_a), _traces(path_b)
    if resumed and any(trace.manifest.parts is not None for trace in (*mine, *theirs)):
        raise UsageError(
            "--resumed lines runs up by each tensor's own digest, and a baseline has none. Give two traces."
        )
    if resumed and any(trace.manifest.every for trace in (*mine, *theirs)):
        raise UsageError("--resumed looks for the checkpoint's weights in each update. Record both without --every.")
    pairs = list(zip(mine, theirs, strict=False))
    if len(mine) != len(theirs):
        labelled = [(a, b) for a in mine for b in theirs if a.manifest.label == b.manifest.label]
        pairs = labelled[:1] or pairs
    results: dict[str, Result] = {}
    for a, b in pairs:
        labels = (short(path_a), short(path_b)) if a.manifest.label == b.manifest.label else None
        if resumed:  # It is meant to read what an earlier start wrote.
            outcome = compare_resumed(a, b.amended(leftovers=[]), tolerance, max_steps, allowances, labels)
        else:
            outcome = compare(a, b, modes.plain(tolerance, max_steps), labels, allowances=allowances)
            if not tolerance:
                suggest_a_tolerance(outcome)
        for path, traces in ((path_a, mine), (path_b, theirs)):
            if _lacks_a_backend(traces):
                outcome.doubt(f"{short(path)} is cut short: it lacks the trace of {BACKENDS[1]}.")
            for other in traces if len(pairs) < len(traces) else ():
                if other not in (a, b):
                    outcome.leave(f"the trace of {other.manifest.label} in {short(path)}")
        results[f"{len(results) + 1}. {a.manifest.label}"] = conclude(outcome)
    result = worst_of(results)
    if result.findings and result.findings[0].since:
        result.notes.append("To find the update and its cause, use `parity diff`, or record both without --every.")
    if result.findings and result.findings[0].distance is not None:
        result.notes.append("Stored traces cannot show whether each run repeats itself. `parity diff` runs them again.")
    return result
