"""Sentences that every kind of report uses."""

from typing import Any

from parity.compare.explainers.graphs import RESULT_DTYPE
from parity.console import plural
from parity.report.result import Finding, Result

_MAX_UNSEEN = 8


def shown(value: Any) -> str:
    """Numbers at full precision, so that a small difference never reads as none."""
    return "none" if value is None else repr(value) if isinstance(value, float) else str(value)


def place(finding: Finding, result: Result) -> str:
    if not finding.update:
        return "in the predictions"
    at = f"between updates {finding.since - 1} and" if finding.since else "at update"
    where = f"{at} {finding.update} of {max(result.updates, finding.update)}"
    starts = [first for first in next(iter(result.sides.values()), {}).get("trainings", []) if first <= finding.update]
    if len(starts) > 1 and not finding.since:
        where += f" (update {finding.update - starts[-1] + 1} of training {len(starts)})"
    if result.ranks < 2 or not finding.ranks:
        return where
    if len(finding.ranks) == result.ranks:
        return f"{where}, on {'both' if result.ranks == 2 else f'all {result.ranks}'} ranks"
    return f"{where}, on {'ranks' if len(finding.ranks) > 1 else 'rank'} {', '.join(map(str, finding.ranks[:8]))}"


def _inconclusive(result: Result) -> str:
    for finding in result.findings:
        if finding.cause == "nondeterminism":
            return f"INCONCLUSIVE {place(finding, result)}: nondeterminism"
        if finding.cause == "leftover-files":
            return "INCONCLUSIVE: leftover-files"
    if not result.crashed:
        return "INCONCLUSIVE"
    text = f"INCONCLUSIVE: {' and '.join(result.crashed)} crashed"
    if not result.updates_agreed:
        return text
    return f"{text}, after {plural(result.updates_agreed, 'update')} that agreed"


def commit_lines(result: Result) -> list[str]:
    sides = [side for side in result.sides.values() if side.get("commit")]
    states = [f"{side['commit'][:10]}, with changes" if side["dirty"] else side["commit"][:10] for side in sides]
    if len(sides) == 2 and states[0] == states[1]:
        return [f"commit: {states[0]}"]
    return [f"commit of {side['label']}: {state}" for side, state in zip(sides, states, strict=True)]


def leading(result: Result) -> Result:
    """What lies behind the first difference, if that has an answer and says something new."""
    behind = result.behind
    if behind is None or behind.verdict == "inconclusive":
        return result
    if behind.passed and any(str(row[0]).endswith(RESULT_DTYPE) for row in result.findings[0].values):
        return result  # One line that computes in a narrower type is seldom meant, though it only rounds.
    places = [[(each.cause, each.update) for each in either.findings] for either in (result, behind)]
    return result if places[0] == places[1] and not behind.findings[0].lines and not behind.about.bisection else behind


def first_difference(result: Result) -> list[str]:
    """Where a report leads with what lies behind it."""
    if leading(result) is result:
        if result.behind and result.behind.passed:
            return ["In float64 the runs agree, so that precision is all that differs."]
        reason = result.behind and result.behind.reason
        return [f"Whether this difference is harmless could not be told. {reason}"] if reason else []
    first, passes = result.findings[0], leading(result).passed
    text = f"Bit for bit, the runs first differ {place(first, result)} ({first.cause})."
    if passes:
        return [f"{text} {first.evidence}", *bisection(result), "With --equivalent, this would be a pass."]
    same = any((each.cause, each.update) == (first.cause, first.update) for each in leading(result).findings)
    return bisection(result) if same else [f"{text} That may be harmless.", *bisection(result)]


def headline(result: Result) -> str:
    if (behind := leading(result)) is result:
        return _headline(result)
    if behind.passed:
        return f"{result.verdict.upper()} bit for bit, but {result.labels[1]} differs only by rounding"
    if result.verdict == "inconclusive":
        return f"INCONCLUSIVE bit for bit, and behind the noise {_headline(behind)}"
    return _headline(behind)


def _headline(result: Result) -> str:
    about = result.about
    partly = result.coverage and (about.allowed or about.resumed_after) and not about.sharpness
    updates = result.coverage.updates if result.coverage and partly else result.updates - (about.resumed_after or 0)
    extent = f"{plural(updates, 'update')} on {plural(result.ranks, 'rank')}"
    extent += f" (weights and gradients read at {about.updates_read:,})" if about.updates_read else ""
    given = f", resumed after update {about.resumed_after}" if about.resumed_after else ""
    given += ", apart from what was allowed" if about.allowed else ""
    if about.replayed and about.replayed.replay and result.verdict != "equivalent":
        given += ", given the same starting weights, batches and random state"
    if result.verdict == "inconclusive":
        return _inconclusive(result)
    if not result.updates and result.coverage:
        extent = f"the outputs for {plural(result.coverage.examples, 'example')}"
    if result.about.updated is not None:
        return f"BASELINE {'WRITTEN' if result.about.updated else 'UNCHANGED'}: {extent}"
    if result.verdict == "identical":
        return f"IDENTICAL{given}: {extent} agree bit for bit"
    if result.verdict == "equivalent" and not result.updates:
        return f"EQUIVALENT: {extent} differ only by rounding"
    if result.verdict == "equivalent":
        ranks = [side["ranks"] for side in result.sides.values()]
        layouts = f"on {plural(ranks[0], 'rank')}" + (f" and on {ranks[1]}" if ranks[0] != ranks[1] else "")
        return f"EQUIVALENT{given}: {plural(updates, 'update')} {layouts} differ only by rounding"
    if result.verdict == "close":
        return f"CLOSE{given}: {extent} agree within the tolerance"
    if len(result.findings) > 1:
        return f"DIVERGED in {len(result.findings)} ways: {', '.join(finding.cause for finding in result.findings)}"
    return f"DIVERGED {place(result.findings[0], result)}: {result.findings[0].cause}"


def explanation(finding: Finding) -> list[str]:
    also = [f"The evidence also fits: {', '.join(finding.alternatives)}."] if finding.alternatives else []
    lines = [finding.agreed, finding.evidence, *also, *(f"{line}." for line in finding.where)]
    return [line for line in lines if line]


def replay_lines(result: Result) -> list[str]:
    lines = [
        f"Allowed ({each.allowance}, update {each.update}): {each.evidence}" for each in result.about.allowed or ()
    ]
    if not (replayed := result.about.replayed):
        return lines
    lines += [f"Left out, as a matter of seeds: {entry.evidence}." for entry in replayed.neutralised]
    return lines if result.coverage else lines + [f"Not checked: {text}." for text in replayed.unchecked]


def _share(value: float) -> str:
    return f"{float(f'{100 * value:.2g}'):.12f}".rstrip("0").rstrip(".") + "%"


def sharpness_lines(result: Result) -> list[str]:
    if not (found := result.about.sharpness):
        return []
    lines = ["Both scripts were run with every float widened to float64."] if found.widened else []
    if found.comparator_reason:
        lines.append(f"A measured noise floor judged them, since {found.comparator_reason.rstrip('.')}.")
    if result.verdict != "equivalent":
        return [" ".join(lines)] if lines else []
    if found.smallest_fault and found.smallest_fault_at_worst:
        lines.append(
            f"The highest score is {found.highest_score:.2g}, where a fault scores over {found.score_limit:g}. "
            f"It would have caught a fault of {_share(found.smallest_fault)} of the gradient in the median update, "
            f"and of {_share(found.smallest_fault_at_worst)} in any."
        )
    if found.real_errors and found.real_error_limits:
        errors, limits = (" and ".join(map(_share, each)) for each in (found.real_errors, found.real_error_limits))
        lines.append(f"In their real types, their first outputs are off by {errors}, where a fault is {limits}.")
    return [" ".join(lines)] if lines else []


def coverage_lines(result: Result) -> list[str]:
    if not (covered := result.coverage):
        return []
    parts = [f"{plural(covered.updates, 'update')} of {plural(covered.tensors, 'tensor')}"] if covered.updates else []
    if result.about.comparator:
        extent = plural(covered.updates, "update") if covered.updates else plural(covered.examples, "example")
        parts = [f"the outputs of {extent}" if covered.updates else extent]
    elif not result.about.sharpness or result.about.sharpness.widened:
        parts += [plural(covered.examples, "evaluated example"), plural(covered.files, "saved file")]
    if covered.metrics:
        parts.append(plural(covered.metrics, "reported metric"))
    line = f"Covered: {', '.join(parts)}."
    unseen = covered.not_covered
    if len(unseen) > _MAX_UNSEEN:
        unseen = [*unseen[:_MAX_UNSEEN], f"{len(unseen) - _MAX_UNSEEN} more things, which the JSON lists"]
    return [f"{line} Not covered: {'; '.join(unseen)}." if unseen else line]


def notes(result: Result) -> list[str]:
    both = (leading(result), result)
    return list(dict.fromkeys(note for each in both for note in each.notes if note not in each.restated))


def bisection(result: Result) -> list[str]:
    search = result.about.bisection
    if not (search and search.first_bad):
        return []
    what = "The crash begins" if result.crashed else "The change is"
    if search.package:
        bad, good, suspects = f"{search.package} {search.first_bad}", search.last_good, search.range
        kind, prefix = "release", f"{search.package} "
    else:
        bad, good = f"{search.first_bad[:10]} ({search.first_bad_title})", (search.last_good or "")[:10]
        kind, prefix, suspects = "commit", "", [commit[:10] for commit in search.range or ()]
    if suspects:
        line = f"{what} in one of {prefix}{', '.join(suspects)}; only the last ran. Last good: {good}."
    else:
        first = f"First {kind} that crashes" if result.crashed else f"First bad {kind}"
        line = f"{first}: {bad}. Last good: {good}. Found in {plural(search.runs, 'run')}."
    return [line, *(f"Skipped {entry.version}: {entry.reason}" for entry in search.skipped)]


def grid_rows(result: Result) -> list[list[str]]:
    return [
        [cell.name, cell.verdict, ", ".join(f"{finding.cause} at update {finding.update}" for finding in cell.findings)]
        for cell in result.about.grid or ()
    ]


def summary_rows(result: Result) -> list[list[str]]:
    """The two sides' updates, final weights and reported metrics."""
    sides, metrics = list(result.sides.values()), list(result.metrics.values())
    rows = [["updates", *(str(side["updates"]) for side in sides)]]
    for name in list(dict.fromkeys(name for side in metrics for name in side))[:12]:
        values = [side.get(name) for side in metrics]
        rows.append(
            [name, *(f"{v:.6g}" if isinstance(v, float) and values[0] == values[1] else shown(v) for v in values)]
        )
    label = "final weights, each run by itself" if result.about.replayed else "final weights"
    return [*rows, [label, *(shown(side["weights"]) for side in sides)]]
