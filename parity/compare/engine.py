"""Reads two traces side by side, once, and gives the verdict."""

import shlex
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from parity.compare.curves import Curves
from parity.compare.diagnosis import Diagnosis, setup_differences
from parity.compare.health import Health
from parity.compare.metrics import reports_nan
from parity.compare.numbers import Tolerance
from parity.compare.pair import Pair, Shared
from parity.compare.result import Result, Verdict
from parity.compare.runs import Run, advance_both
from parity.console import plural, short
from parity.trace.format import Record
from parity.trace.reader import Trace


def compare(
    a: Trace,
    b: Trace,
    tolerance: Tolerance | None = None,
    keys: tuple[str, str] = ("a", "b"),
    labels: tuple[str, str] | None = None,
    diagnose: Callable[[Shared], Diagnosis] = Diagnosis,
) -> Result:
    """`keys` name the sides in the JSON, and `labels` in sentences."""
    labels = labels or (a.manifest["label"], b.manifest["label"])
    if labels[0] == labels[1]:
        labels = f"{labels[0]} (A)", f"{labels[1]} (B)"
    runs = Run(a, labels[0]), Run(b, labels[1])
    shared = Shared(runs, tolerance or Tolerance())
    diagnosis, curves, health = diagnose(shared), Curves(), [Health(run) for run in runs]
    pairs = {n: Pair(rank, runs[1].ranks[n], shared) for n, rank in runs[0].ranks.items() if n in runs[1].ranks}
    diagnosis.begin()

    update, parted = 0, None
    broken: list[str] = []
    last_common: tuple[Pair, Record, Record] | None = None
    while advance_both(*runs):
        update += 1
        active = [{n for n, rank in run.ranks.items() if rank.update} for run in runs]
        if not parted and active[0] != active[1]:
            parted = update, min(active[0] ^ active[1])
        if not parted:
            current = {n: pairs[n] for n in sorted(active[0])}
            try:
                if update > 1:  # An evaluation before any training is a sanity check, and changes nothing.
                    diagnosis.after_update(update - 1)
                diagnosis.update(current, update)
            except (LookupError, TypeError, ArithmeticError) as error:  # A broken check must not pass for agreement.
                broken = broken or [
                    f"Parity failed to compare update {update}: {error!r}. Please report it, with both traces"
                ]
            first = next(iter(current.values()))
            last_common = first, first.a.update["weights"], first.b.update["weights"]
        curves.add(update, *runs)
        for watcher in health:
            watcher.watch()

    problems = [f"{run.label} {problem}" for run in runs if (problem := run.problem())] + broken
    if parted and not problems and not min(runs, key=lambda run: run.updates).halted:
        diagnosis.lengths_differ(*parted)
    elif update and not problems and not any(run.halted for run in runs):
        if not any(run.stopped for run in runs):
            diagnosis.after_update(update)
        diagnosis.end(pairs, update)

    verdict, reason = _verdict(shared, diagnosis, problems)
    unreliable = any(run.blind_spots() for run in runs) or (
        problems and any(len(run.ranks) < run.world for run in runs)
    )
    versions = [run.versions for run in runs]
    return Result(
        verdict,
        updates=update,
        ranks=max(len(run.ranks) for run in runs),
        findings=[] if unreliable else diagnosis.findings,
        reason=reason,
        metrics={key: run.last_metrics() for key, run in zip(keys, runs, strict=True)},
        warnings=[warning for watcher in health for warning in watcher.warnings()],
        notes=_notes(shared, verdict),
        sides={key: describe(run) for key, run in zip(keys, runs, strict=True)},
        differences={
            "versions": {
                name: [v, versions[1][name]] for name, v in versions[0].items() if versions[1].get(name, v) != v
            },
            "setup": setup_differences(shared),
        },
        tensors=_furthest(last_common) if diagnosis.findings else [],
        curves=curves.points,
    )


def _furthest(last_common: tuple[Pair, Record, Record] | None) -> list[dict[str, Any]]:
    found = last_common[0].differing(*last_common[1:]) if last_common else []
    return [asdict(difference) for difference in found[:10] if difference.name]


def _verdict(shared: Shared, diagnosis: Diagnosis, problems: list[str]) -> tuple[Verdict, str | None]:
    a, b = shared.runs
    first = min((finding.update for finding in diagnosis.findings), default=None)
    if problems:
        return "inconclusive", "\n".join(problem.rstrip(".") + "." * ("Log: " not in problem) for problem in problems)
    if not a.updates and not b.updates:
        return "inconclusive", "Neither run trained: no step of a torch.optim optimizer was seen."
    if a.not_finite and b.not_finite and (first is None or first >= max(a.not_finite, b.not_finite)):
        return "inconclusive", f"Both runs reached NaN or infinity, by update {max(a.not_finite, b.not_finite)}."
    if first:
        return "diverged", None
    if a.halted or b.halted:
        return "inconclusive", "A run was ended early, and shows no difference up to there."
    if not a.trained and not b.trained:
        return "inconclusive", f"Neither run trained: no weight changed in {plural(a.updates, 'update')}."
    if reports_nan(a) and reports_nan(b):
        return "inconclusive", "Both runs report a loss of NaN or infinity."
    return "close" if shared.inexact else "identical", None


def _notes(shared: Shared, verdict: Verdict) -> list[str]:
    notes = list(shared.notes.values()) if verdict in ("identical", "close") else []
    for run in shared.runs:
        notes += [f"{run.label}: {note}" for note in run.trace.manifest.get("notes", ())]
        if run.halted:
            why = "after it had diverged. --keep-going lets it finish" if verdict == "diverged" else "early"
            notes.append(f"{run.label} was ended {why}.")
        if (idle := len(run.trace.idle)) and run.ranks:
            notes.append(f"{run.label}: {plural(idle, 'process')} ran a model without training, and was not compared.")
    if verdict in ("identical", "close"):
        if any(run.stopped for run in shared.runs):
            notes.append(f"The scripts were ended after update {shared.runs[0].updates}; nothing later was compared.")
        if setup := setup_differences(shared):
            notes.append(
                f"The runs differ in {' and '.join(setup)}"
                + ", which changed no bit." * (verdict == "identical")
                + "." * (verdict == "close")
            )
    return notes


def describe(run: Run) -> dict[str, Any]:
    start, end = (run.first.start, run.first.end) if run.first else ({}, {})
    return {
        "label": run.label,
        "command": shlex.join(run.trace.manifest["command"]),
        "trace": str(run.trace.path),
        "updates": run.updates,
        "ranks": len(run.ranks),
        "seeded": all(rank.seeds for rank in run.ranks.values()),
        "weights": end.get("weights", {}).get("digest"),
        "framework": start.get("framework"),
        "setup": start.get("setup", {}),
        "versions": run.versions,
    }


def inspect(trace: Trace) -> tuple[Run, Health, str | None]:
    """One run read to its end, and why it cannot serve as a record of training, if it cannot."""
    run = Run(trace)
    health = Health(run)
    while run.advance():
        health.watch()
    problem = run.problem()
    if not problem and not run.trained:
        problem = f"did not train: no weight changed in {plural(run.updates, 'update')}"
    if not problem and run.not_finite:
        problem = f"reached NaN or infinity at update {run.not_finite}"
    return run, health, problem and f"{run.label} {problem}" + "." * ("Log: " not in problem)


def compare_stored(path_a: Path, path_b: Path, tolerance: Tolerance) -> Result:
    b = Trace.open(path_b)
    a = Trace.open(path_a, b.manifest["label"])
    b = Trace.open(path_b, a.manifest["label"])
    same_label = a.manifest["label"] == b.manifest["label"]
    result = compare(a, b, tolerance, labels=(short(path_a), short(path_b)) if same_label else None)
    if result.findings and result.findings[0].distance is not None:
        result.notes.append("Stored traces cannot show whether each run repeats itself. `parity diff` runs them again.")
    return result
