"""Turns an outcome into the result that users get: the verdict, and the evidence in words, with its fixes."""

import shlex
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from parity.compare import causes
from parity.compare.evidence import Evidence
from parity.compare.outcome import Excused, NotCovered, Note, Outcome, ToleranceHint, Warned, unexplained
from parity.compare.runs import Run
from parity.report.result import About, Allowed, Coverage, Finding, Result

Keys = tuple[str, str]


def _worded(words: Callable[[Evidence], str], seen: Evidence) -> str:
    try:
        return words(seen)
    except Exception as error:  # A sentence that cannot be made must not hide the verdict.
        return unexplained(repr(error))


def worded_finding(seen: Evidence, side: str | None = None) -> Finding:
    return Finding(
        seen.cause,
        _worded(causes.text, seen),
        "" if seen.since else _worded(causes.fix, seen),
        seen.update,
        seen.rank,
        list(seen.ranks),
        seen.shown_subject,
        values=list(map(list, seen.shown_rows)),
        agreed=seen.agreed,
        alternatives=list(seen.alternatives),
        where=seen.shown_where,
        distance=seen.distance,
        side=side,
        lines=seen.shown_lines,
        since=seen.since,
    )


def warning(seen: Evidence) -> Finding:
    return worded_finding(seen, side=seen.sides[0].label)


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


def _updates_agreed(outcome: Outcome) -> int | None:
    runs = outcome.runs
    if any(run.blind_spots() or run.trace.manifest.leftovers or len(run.ranks) < run.world for run in runs):
        return None
    made = [min((rank.updates for rank in run.ranks.values()), default=0) for run in runs]
    made += [run.unread_since - 1 for run in runs if run.unread_since]
    return min([*made, *((each.since or each.update) - 1 for each in outcome.findings)])


def _about(outcome: Outcome, about: About) -> About:
    excused = ((each.allowance, each.evidence) for each in outcome.events(Excused))
    allowed = [Allowed(str(by), seen.cause, seen.update, _worded(causes.text, seen)) for by, seen in excused]
    gap = None if outcome.format_1 or outcome.found else max(outcome.tolerated.values(), default=None)
    operations = (each.explanations["operation"] for each in outcome.findings if "operation" in each.explanations)
    gaps = next(filter(None, (each.facts.get("gaps") for each in operations)), None)
    about = replace(about, resumed_after=outcome.resumed_after, largest_gap=gap, gaps_by_operator=gaps)
    about = replace(about, updates_read=outcome.runs[0].updates_read if outcome.passed else None)
    return replace(about, allowed=allowed) if outcome.allowances else about


def _coverage(outcome: Outcome) -> Coverage:
    covered, unseen = outcome.covered, sorted(outcome.events(NotCovered), key=lambda each: each.reach)
    counts = covered.updates, covered.tensors, covered.examples, len(covered.files), len(covered.metrics)
    return Coverage(*counts, [each.what for each in unseen])


def conclude(
    outcome: Outcome, keys: Keys = ("a", "b"), about: About | None = None, behind: Result | None = None
) -> Result:
    """`keys` name the sides in the JSON, and `about` has what only the caller knows."""
    runs, verdict = dict(zip(keys, outcome.runs, strict=True)), outcome.verdict
    digests = dict(zip(keys, outcome.final_digests, strict=True))
    notes = [note for note in outcome.events(Note) if verdict in note.verdicts]
    if behind and behind.verdict == "diverged":
        notes = [note for note in notes if not isinstance(note, ToleranceHint)]
    crashed = [run.label for run in outcome.runs if run.trace.manifest.status == "failed" and not run.cut]
    return Result(
        verdict,
        updates=outcome.updates,
        ranks=max(len(run.ranks) for run in outcome.runs),
        findings=list(map(worded_finding, outcome.findings)),
        reason=outcome.reason,
        metrics={key: run.last_metrics() for key, run in runs.items()},
        warnings=[warning(each.evidence) for each in outcome.events(Warned)],
        notes=[note.text for note in notes],
        sides={key: describe(run) | {"weights": digests[key]} for key, run in runs.items()},
        differences={"versions": outcome.version_differences(), "setup": outcome.setup_differences()},
        tensors=[] if outcome.obstacle else list(map(asdict, outcome.furthest)),
        curves=outcome.curves,
        crashed=crashed,
        updates_agreed=_updates_agreed(outcome) if crashed else None,
        coverage=_coverage(outcome) if outcome.passed else None,
        behind=behind,
        about=_about(outcome, about or About()),
        by_seed=any(map(causes.by_seed, outcome.findings)),
        by_layout=any(map(causes.by_layout, outcome.findings)),
        restated=[note.text for note in notes if note.restates and outcome.passed],
    )
