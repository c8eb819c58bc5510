"""Turns a comparison into the result that users get: the verdict, and the evidence in words, with advice."""

import shlex
from dataclasses import asdict
from typing import Any

from parity.compare.comparison import PASSES, Comparison, Verdict, judge
from parity.compare.context import Context, differences
from parity.compare.evidence import Found
from parity.compare.runs import Run
from parity.compare.table import agreed_before
from parity.console import plural
from parity.report import coverage
from parity.report.advice import advise
from parity.report.result import About, Allowed, Finding, Result

Keys = tuple[str, str]


def _agreed(found: Found, first_cause: bool) -> str:
    """What is known to be the same before a finding. With several causes, that is known of none."""
    cause, before = found.evidence.cause, found.update - 1
    if not found.update or cause == "leftover-files":
        return ""
    if found.evidence.after_training and cause != "nondeterminism" and not found.resumed:
        return "Every update agrees."
    if not first_cause or cause == "nondeterminism" or not found.evidence.vouches:
        return ""
    if cause in ("evaluation", "saved-weights"):
        return f"Training agrees for {plural(found.update, 'update')}."
    if stages := [] if cause == "run-length" else agreed_before(cause):
        listed = f"{', '.join(stages[:-1])} and {stages[-1]}" if len(stages) > 1 else stages[0]
        return f"{listed.capitalize()} agree up to here."
    if not before:
        return ""
    return f"{'Training' if cause == 'run-length' else 'Everything'} agrees for {plural(before, 'update')}."


def _finding(found: Found, agreed: str = "", side: str | None = None) -> Finding:
    evidence = found.evidence
    return Finding(
        found.cause,
        found.text(),
        advise(found),
        found.update,
        found.rank,
        found.ranks,
        found.subject,
        values=list(map(list, found.rows)),
        agreed=agreed,
        alternatives=[evidence.cause] if found.setup_explains else evidence.alternatives,
        where=found.where,
        distance=evidence.distance,
        side=side,
        lines=found.operation.lines if found.operation else [],
    )


def warning(found: Found) -> Finding:
    return _finding(found, side=found.sides[0].label)


def describe(run: Run) -> dict[str, Any]:
    first = run.first
    return {
        "label": run.label,
        "command": shlex.join(run.trace.manifest.command),
        "commit": run.trace.manifest.commit,
        "dirty": run.trace.manifest.dirty,
        "trace": str(run.trace.path),
        "updates": run.updates,
        "ranks": len(run.ranks),
        "trainings": first.trainings[:1000] if first and first.updates else [],
        "seeded": all(rank.seeds for rank in run.ranks.values()),
        "weights": first.end.weights.digest if first and first.end else None,
        "framework": first.who.framework if first else None,
        "setup": run.setup,
        "versions": run.versions,
    }


def _notes(comparison: Comparison, verdict: Verdict) -> list[str]:
    context, passed = comparison.context, verdict in PASSES
    notes = list(context.notes.values()) if passed else []
    for run in context.runs:
        notes += [f"{run.label}: {note}" for note in run.trace.manifest.notes]
        if run.halted:
            why = "after it had diverged. --keep-going lets it finish" if verdict == "diverged" else "early"
            notes.append(f"{run.label} was ended {why}.")
        if run.trace.idle and run.ranks:
            notes.append(coverage.idle_note(run))
    if passed and any(run.stopped for run in context.runs) and not context.alignment:
        notes.append(coverage.stop_note(context))
    if (
        not context.update
        and not context.inference
        and all(run.trace.idle for run in context.runs)
        and context.both_current
    ):
        notes.append("If the scripts only predict, compare them with --inference.")
    if passed and (setup := " and ".join(context.setup_differences())):
        harmless = ", which changed no bit" if verdict == "identical" else ""
        notes.append(f"The runs differ in {setup}{harmless}.")
    if verdict == "close" and context.needed and context.both_current:
        (update, stage), distance = max(context.needed.items(), key=lambda item: item[1])
        beyond = " beyond --atol" if context.closeness.atol else ""
        notes.append(
            f"The largest gap{beyond} is {distance:.2g} of the size, at update {update}, in the stage '{stage}'."
        )
    used = {allowance for allowance, *_ in context.allowed}
    notes += [f"--allow {each} was not needed." for each in context.allowances if passed and each not in used]
    return notes + comparison.remarks


def _updates_agreed(comparison: Comparison) -> int | None:
    runs = comparison.context.runs
    if any(run.blind_spots() or run.trace.manifest.leftovers or len(run.ranks) < run.world for run in runs):
        return None
    made = (
        min((rank.updates for run in runs for rank in run.ranks.values()), default=0)
        if all(r.ranks for r in runs)
        else 0
    )
    return min([made, *(found.update - 1 for found in comparison.findings)])


def _about(context: Context) -> About:
    found = [Allowed(str(key[0]), each.cause, each.update, each.text()) for key, each in context.allowed.items()]
    joined = context.join.update if context.join and context.join.exact else None
    gap = max(context.needed.values(), default=None) if context.both_current and not context.findings else None
    return About(allowed=found if context.allowances else None, resumed_after=joined, largest_gap=gap)


def conclude(comparison: Comparison, keys: Keys = ("a", "b")) -> Result:
    """`keys` name the sides in the JSON."""
    context, (verdict, reason) = comparison.context, judge(comparison)
    runs = dict(zip(keys, context.runs, strict=True))
    sides = {key: describe(run) for key, run in runs.items()}
    for key, seconds in zip(keys, comparison.seconds or (), strict=False):
        sides[key]["seconds"] = round(seconds, 1) or None
    crashed = [run.label for run in context.runs if run.trace.manifest.status == "failed" and not run.cut]
    return Result(
        verdict,
        updates=context.update,
        ranks=max(len(run.ranks) for run in context.runs),
        findings=[
            _finding(found, _agreed(found, not (context.alignment or context.floor or context.join or context.allowed)))
            for found in comparison.findings
        ],
        reason=reason,
        metrics={key: run.last_metrics() for key, run in runs.items()},
        warnings=list(map(warning, comparison.warnings)),
        notes=_notes(comparison, verdict),
        sides=sides,
        differences={
            "versions": differences(*(run.versions for run in context.runs)),
            "setup": context.setup_differences(),
        },
        tensors=list(map(asdict, comparison.furthest)),
        curves=comparison.curves,
        crashed=crashed,
        updates_agreed=_updates_agreed(comparison) if crashed else None,
        coverage=coverage.of(context) if comparison.passed else None,
        about=_about(context),
        restated=coverage.restated(context) if comparison.passed else [],
    )
