"""The metrics that scripts report themselves."""

import math
from itertools import islice, zip_longest

import xxhash

from parity.compare.comparators import Scoring
from parity.compare.context import Context
from parity.compare.evidence import Evidence, found
from parity.compare.runs import Run
from parity.console import some
from parity.trace.schema import Metrics

_FLOAT32 = 2.0**-22
"""Two float32 roundings of one ratio lie within this of each other."""
_ITEM = 4
"""Characters of detail for each item of a list."""


def _same_number(a: float, b: float, context: Context) -> bool:
    if a == b or (a != a and b != b):
        return True
    if isinstance(a, int) and isinstance(b, int):
        return False
    return math.isclose(a, b, rel_tol=_FLOAT32) or context.close([a], [b])


def _kind(line: Metrics, name: str) -> str | None:
    if name in line.numbers:
        return "a number"
    if name in line.others:
        return "text, a list or null"
    return "an object" if any(other.startswith(f"{name}.") for other in (*line.numbers, *line.others)) else None


def _line(a: Metrics, b: Metrics, context: Context) -> Evidence | None:
    for name, (count, digest) in a.others.items():
        other_count, other_digest = b.others.get(name, (count, digest))
        if count != other_count:
            return found("evaluation", "metric", subject=name, rows=[[f"items in {name}", count, other_count]])
        if digest != other_digest and isinstance(context.comparator, Scoring):
            context.leave(f"the reported {name}, which is known only by its bits", "metric bits")
        elif digest != other_digest:
            mine, theirs = a.detail.get(name, ""), b.detail.get(name, "")
            starts = range(0, min(len(mine), len(theirs)), _ITEM)
            places = [at // _ITEM for at in starts if mine[at : at + _ITEM] != theirs[at : at + _ITEM]]
            row = [f"digest of {name}", digest, other_digest]
            where = (
                [f"{len(places)} of its {count} items differ, first at position {places[0]}"]
                if places and count > 1
                else []
            )
            return found("evaluation", "metric", subject=name, rows=[row], where=where)
    for name, value in a.numbers.items():
        if name in b.numbers and not _same_number(value, b.numbers[name], context):
            return found("evaluation", "metric", subject=name, rows=[[name, value, b.numbers[name]]])
    for name in sorted({*a.numbers, *a.others, *b.numbers, *b.others}):
        kinds = _kind(a, name), _kind(b, name)
        if all(kinds) and kinds[0] != kinds[1]:
            return found("evaluation", "metric", subject=name, rows=[[name, *kinds]])
    context.outcome.covered.metrics.update(list({*a.numbers, *a.others} & {*b.numbers, *b.others} - {"update"})[:256])
    if timings := sorted({*a.detail, *b.detail} - {*a.others, *b.others}):
        context.leave(f"the reported {some(timings)}, taken for timing by name")
    if odd := sorted({*a.numbers, *a.others} ^ {*b.numbers, *b.others}):
        text = f"Only one side reports {', '.join(odd[:5])}, so that was not compared."
        context.leave(f"the reported {some(odd)}, which only one side has", "metric names", one_sided=True, note=text)
    return None


def _unordered(run: Run) -> int:
    """Ranks that share the file write their lines in any order."""
    lines = (repr((sorted(line.numbers.items()), sorted(line.others.items()))) for line in run.trace.metrics or ())
    return sum(xxhash.xxh3_64_intdigest(line.encode()) for line in lines)


def metrics(context: Context) -> Evidence | None:
    a, b = context.runs
    reporting = [run for run in (a, b) if run.trace.manifest.metrics]
    if len(reporting) == 1:
        text = f"Only {reporting[0].label} reports metrics, so they were not compared."
        context.leave(f"the metrics, which only {reporting[0].label} reports", one_sided=True, note=text)
    if not reporting and context.outcome.covered.examples:
        context.leave("what the scripts compute from the outputs, since they report no metrics")
    if len(reporting) < 2:
        return None
    if context.resume_point and a.stopped:
        context.leave("the metrics, whose lines cannot be lined up from their end")
        return None
    counts = [run.trace.manifest.metrics for run in context.runs]
    if isinstance(context.comparator, Scoring) and context.plan and context.plan.random_evaluation:
        context.leave("the evaluation and the metrics, since it draws random numbers")
        return None
    if a.world != b.world and counts[0] != counts[1]:
        context.leave("the metrics, which other numbers of ranks report")
        return None
    before = max(0, counts[0] - counts[1]) if context.resume_point else 0
    for mine, theirs in zip_longest(islice(a.trace.metrics or (), before, None), b.trace.metrics or ()):
        if mine is None or theirs is None:
            if a.stopped or b.stopped:
                context.leave("the last lines of metrics, which only one side reports", one_sided=True)
                return None
            return found("evaluation", "metric", rows=[["lines of metrics", *counts]])
        if seen := _line(mine, theirs, context):
            update = mine.numbers.get("update")
            if isinstance(update, int) and 0 < update <= a.updates:
                seen = seen.but(update=update)
            return None if a.world > 1 and _unordered(a) == _unordered(b) else seen
    return None


def reports_nan(run: Run) -> bool:
    return any(
        isinstance(v, float) and not math.isfinite(v) for name, v in run.last_metrics().items() if "loss" in name
    )
