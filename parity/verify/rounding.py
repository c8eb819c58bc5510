"""How far rounding moves a run: the envelope of a portable baseline, and the tolerance that a difference would need."""

import math
from collections.abc import Iterable
from itertools import accumulate, takewhile

from parity.compare.closeness import LAST_BITS, Envelope, Tolerance
from parity.compare.comparison import Comparison
from parity.compare.engine import compare
from parity.compare.pairing.ranks import RankWithRank
from parity.trace.reader import Trace

NUDGES = 4
_MARGIN, _LEAST = 3, 1e-5
_TIGHT, _TIGHT_LOSS = 0.02, 1e-3
"""The widest tolerance that is still worth a pass, and the same for the loss."""
_ANY = Tolerance(0.5)


def _rounded_up(value: float) -> float:
    unit = 10.0 ** math.floor(math.log10(value))
    return float(f"{math.ceil(value / unit) * unit:.1g}")


def _by_update(needed: Iterable[tuple[int, float]], updates: int) -> list[float]:
    """Never narrowing, since each is only an estimate."""
    widest = [0.0] * updates
    for update, distance in needed:
        if update <= updates:
            widest[max(update, 1) - 1] = max(widest[max(update, 1) - 1], distance)
    return list(accumulate(widest, max))


def _agreed(comparison: Comparison) -> int:
    made = min(run.updates for run in comparison.context.runs)
    return min([made, *(max(0, found.update - 1) for found in comparison.context.findings)])


def measure_envelope(baseline: Trace, nudged: list[Trace]) -> tuple[Envelope, str]:
    """For as many updates as it stays tight, with the reason why it ends there."""
    comparisons = [compare(baseline, trace, Envelope({"": [_ANY.rtol or 0]})) for trace in nudged]
    updates = min(0 if each.problems else _agreed(each) for each in comparisons)
    needed = [(*key, distance) for each in comparisons for key, distance in each.context.needed.items()]
    stages = {}
    for stage in sorted({stage for _, stage, _ in needed} | {"loss"}):
        row = _by_update(((update, distance) for update, name, distance in needed if name == stage), updates)
        widths = (_rounded_up(max(_LEAST, _MARGIN * distance)) for distance in row)
        stages[stage] = list(takewhile((_TIGHT_LOSS if stage == "loss" else _TIGHT).__ge__, widths))
    tight, loosest = min((len(row), stage) for stage, row in stages.items())
    reasons = [text for each in comparisons for text in (*each.problems, *(found.text() for found in each.findings))]
    reason = reasons[0] if reasons and tight == updates else f"Rounding alone moves the stage '{loosest}' too far."
    return Envelope({stage: row[:tight] for stage, row in stages.items() if tight}), reason


def passing_tolerance(comparison: Comparison) -> str | None:
    """For a difference in the last bits: a tolerance that has been tried, and passes."""
    context, distances = comparison.context, [found.evidence.distance for found in comparison.findings]
    if comparison.verdict != "diverged" or context.closeness or not context.both_current:
        return None
    if distances[0] is None or distances[0] >= LAST_BITS:
        return None
    a, b = (run.trace for run in context.runs)
    loose = compare(a, b, _ANY)
    row = _by_update(((update, distance) for (update, _), distance in loose.context.needed.items()), _agreed(loose))
    if not (row := list(takewhile(_TIGHT_LOSS.__ge__, row))):
        return None
    rtol, whole = _rounded_up(max(2 * row[-1], 1e-7)), loose.passed and len(row) == loose.context.update
    if not compare(a, b, Tolerance(rtol), RankWithRank(limit=None if whole else len(row))).passed:
        return None
    return f"--rtol {rtol:g}{'' if whole else f' --max-steps {len(row)}'} would pass."
