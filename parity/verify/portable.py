"""Makes a baseline portable: it gains its widened run, and an envelope for each of the two."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from parity.compare.comparators import Envelope
from parity.compare.engine import compare
from parity.compare.health import inspect
from parity.compare.outcome import NotCovered
from parity.compare.runs import Run
from parity.console import plural, short
from parity.trace.baseline import write_baseline
from parity.trace.reader import Trace, open_baseline
from parity.verify.rounding import PERTURBATIONS, measure_envelope

Rerun = Callable[..., list[Trace]]
"""Starts the target again, given a name, a purpose and changes to its `RecordConfig`. A workload gives two traces."""


def updates_of(trace: Trace) -> int:
    return Run(trace).read_to_the_end().updates


def is_portable(trace: Trace) -> bool:
    return bool(trace.manifest.envelope or trace.widened)


def portable_updates(trace: Trace) -> int:
    """Widened, a run draws other random numbers, and so may stop at another update."""
    held, made = Envelope(trace.manifest.envelope).updates, updates_of(trace)
    if not trace.widened:
        return held
    widened = Envelope(trace.widened.manifest.envelope).updates
    return made if widened == updates_of(trace.widened) else min(made, max(held, widened))


def _says_the_same(old: Trace, new: Trace) -> bool:
    """Not if something was left out of the comparison, such as a metric that is new."""
    outcome = compare(old, new)
    other_context = outcome.setup_differences() or outcome.version_differences()
    left_out = any(each.one_sided for each in outcome.events(NotCovered))
    same_reach = (old.manifest.finish, old.manifest.inference) == (new.manifest.finish, new.manifest.inference)
    same_reach = same_reach and old.manifest.every == new.manifest.every
    return outcome.verdict == "identical" and same_reach and not other_context and not left_out


def same_runs(stored: list[Trace], traces: list[Trace]) -> bool:
    """Whether storing these would change nothing that matters."""
    try:
        return all(_says_the_same(old, new) for old, new in zip(stored, traces, strict=True))
    except (OSError, ValueError):  # There is no baseline yet, or it is damaged.
        return False


def record_widened(rerun: Rerun, scheme: str) -> list[Trace]:
    """It draws in float64 too, since another CPU may round a float32 draw otherwise."""
    return rerun("widened", " with every float in float64", widen="float64", scheme=scheme)


def failure(widened: Trace) -> str | None:
    """Why a widened start cannot vouch for its run. It may be stored, so it quotes nothing from the log."""
    label, error = widened.manifest.label, widened.manifest.error
    return f"{label} fails with {error}." if error else inspect(Trace.open(widened.path)).problem


def _summaries(traces: list[Trace], folder: Path) -> list[Trace]:
    """An envelope is measured on what a baseline keeps."""
    write_baseline(traces, folder / "summary.jsonl")
    return open_baseline(folder / "summary.jsonl")


def _real_envelopes(rerun: Rerun, traces: list[Trace], folder: Path) -> list[tuple[Envelope, str]]:
    """A further start can only shorten an envelope, so it goes no further than those before it have left open."""
    summaries, made = _summaries(traces, folder), max(map(updates_of, traces))
    starts: list[list[Trace]] = []
    reach = made
    while reach and len(starts) < PERTURBATIONS:
        number, bound = len(starts) + 1, {"max_steps": reach + 1, "finish": False} if reach + 1 < made else {}
        purpose = f" on slightly moved weights, {number} of {PERTURBATIONS}"
        starts.append(rerun(f"perturbed-{number}", purpose, perturb_start=number - 1, **bound))
        measured = list(map(measure_envelope, summaries, map(list, zip(*starts, strict=True))))
        reach = max(envelope.updates for envelope, _ in measured)
    return measured


def _widened_envelopes(rerun: Rerun, traces: list[Trace], folder: Path) -> list[tuple[Envelope, str]]:
    moved = rerun("widened-perturbed", " in float64, on slightly moved weights", widen="float64", perturb_start=0)
    summaries = (summary.amended(widened=True) for summary in _summaries(traces, folder))
    # Opened afresh, a trace quotes nothing from its log, and the reason may be stored.
    return list(map(measure_envelope, summaries, ([Trace.open(trace.path)] for trace in moved)))


def _with_widened(real: Trace, widened: Trace, envelope: Envelope, why: str, notes: list[str]) -> Trace:
    if not envelope.updates:
        notes.append(f"Its widened run cannot be used: {why}")
        return real.amended(not_widened=why)
    if envelope.updates < updates_of(widened):
        notes.append(f"Even in float64 it holds for only {plural(envelope.updates, 'update')}. {why}")
    return replace(real, widened=widened.amended(envelope=envelope.stages))


def make_portable(
    rerun: Rerun, traces: list[Trace], known: list[Trace], folder: Path
) -> tuple[list[Trace], list[str], list[str]]:
    """The traces to store, why one of them cannot be made portable, and notes.

    `known` is the stored baseline, if the real runs are as it has them. It comes back if all else is too.
    """
    widened = record_widened(rerun, traces[0].scheme)
    failed = next(((why, trace.log) for trace in widened if (why := failure(trace))), None)
    notes: list[str] = []
    if failed:
        notes.append(f"Its widened run cannot be used: {failed[0]} The log is {short(failed[1] or folder)}")
        traces = [trace.amended(not_widened=failed[0]) for trace in traces]
    elif same_runs([each.widened for each in known if each.widened], widened):
        return known, [], notes
    else:
        both = zip(traces, widened, _widened_envelopes(rerun, widened, folder), strict=True)
        traces = [_with_widened(real, wide, *measured, notes) for real, wide, measured in both]
    if known and all(each.manifest.not_widened for each in (*known, *traces)):
        traces, problems = known, []
    elif known and all(map(is_portable, known)):
        traces = [new.amended(envelope=old.manifest.envelope) for old, new in zip(known, traces, strict=True)]
        problems = ["Not even its first update is portable." for trace in traces if not is_portable(trace)]
    else:
        real = list(zip(traces, _real_envelopes(rerun, traces, folder), strict=True))
        traces = [trace.amended(envelope=envelope.stages) for trace, (envelope, _) in real]
        reasons = (why for trace, (envelope, why) in real if not (envelope.updates or trace.widened))
        problems = [f"Not even its first update is portable. {why}" for why in reasons]
    (folder / "summary.jsonl").unlink(missing_ok=True)
    return traces, problems, list(dict.fromkeys(notes))
