"""Checks of the metrics that scripts report themselves."""

import math
from itertools import zip_longest
from typing import Any

import xxhash

from parity.compare.fixes import fix
from parity.compare.pair import Shared
from parity.compare.result import Finding
from parity.compare.runs import Run
from parity.trace.format import Record

_FLOAT32 = 2.0**-22
"""Two float32 roundings of one ratio lie within this of each other."""


def _same_number(a: float, b: float, shared: Shared) -> bool:
    if a == b or (a != a and b != b):
        return True
    if isinstance(a, int) and isinstance(b, int):
        return False
    return math.isclose(a, b, rel_tol=_FLOAT32) or shared.close([a], [b])


def _line(a: Record, b: Record, shared: Shared) -> tuple[str, str, list[Any]] | None:
    for name, (count, digest) in a["others"].items():
        if name not in b["others"] or b["others"][name] == [count, digest]:
            continue
        if count != b["others"][name][0]:
            return name, f"The runs report other numbers of {name}.", [name, count, b["others"][name][0]]
        mine, theirs = (record.get("detail", {}).get(name, "") for record in (a, b))
        odd = [
            start // 4
            for start in range(0, min(len(mine), len(theirs)), 4)
            if mine[start : start + 4] != theirs[start : start + 4]
        ]
        how = f": {len(odd)} of {count}, first at position {odd[0]}" if odd and count > 1 else ""
        return name, f"The reported {name} differ{how}.", [f"digest of {name}", digest, b["others"][name][1]]
    for name, value in a["numbers"].items():
        if name in b["numbers"] and not _same_number(value, b["numbers"][name], shared):
            return (
                name,
                f"The runs compute the same outputs, but report another {name}.",
                [name, value, b["numbers"][name]],
            )
    names = [{*record["numbers"], *record["others"]} for record in (a, b)]
    if odd_names := sorted(names[0] ^ names[1]):
        shared.note("metric names", f"Only one side reports {', '.join(odd_names[:5])}, so that was not compared.")
    return None


def _unordered(run: Run) -> int:
    """Ranks that share the file write their lines in any order."""
    lines = (
        repr((sorted(line["numbers"].items()), sorted(line["others"].items()))) for line in run.trace.metrics or ()
    )
    return sum(xxhash.xxh3_64_intdigest(line.encode()) for line in lines)


def metrics(shared: Shared) -> Finding | None:
    a, b = shared.runs
    counts = [run.trace.manifest.get("metrics", 0) for run in (a, b)]
    if not all(counts):
        if any(counts):
            shared.note(
                "metrics", f"Only {shared.runs[not counts[0]].label} reports metrics, so they were not compared."
            )
        return None
    for mine, theirs in zip_longest(a.trace.metrics or (), b.trace.metrics or ()):
        if mine is None or theirs is None:
            if a.stopped or b.stopped:
                return None
            evidence = "The runs report their metrics a different number of times."
            return Finding("evaluation", evidence, fix("evaluation"), a.updates, values=[["lines of metrics", *counts]])
        if found := _line(mine, theirs, shared):
            if _unordered(a) == _unordered(b):
                return None
            update = mine["numbers"].get("update")
            update = update if isinstance(update, int) and 0 < update <= a.updates else a.updates
            return Finding("evaluation", found[1], fix("evaluation"), update, subject=found[0], values=[found[2]])
    return None


def reports_nan(run: Run) -> bool:
    return any(
        isinstance(v, float) and not math.isfinite(v) for name, v in run.last_metrics().items() if "loss" in name
    )
