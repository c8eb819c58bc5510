"""How far rounding moves a run: the envelope of a portable baseline, and the tolerance that a difference would need."""

import math
from collections.abc import Iterable
from itertools import accumulate, takewhile
from typing import NamedTuple

from parity.compare import modes
from parity.compare.causes import text
from parity.compare.comparators import Envelope
from parity.compare.engine import compare
from parity.compare.outcome import Outcome, ToleranceHint
from parity.compare.sketches import LAST_BITS, Tolerance
from parity.trace.reader import Trace

PERTURBATIONS = 4
_ANY = Tolerance(0.5)


class _Bounds(NamedTuple):
    """How a measured gap becomes a tolerance."""

    margin: float
    least: float
    tight: float
    """The widest that is still worth a pass."""


_SKETCHES, _LOSS = _Bounds(3, 1e-5, 0.02), _Bounds(3, 1e-5, 1e-3)
# A sketch is stored in float32, and the loss in full. Past these widths, even float64 is turning chaotic.
_WIDENED_SKETCHES, _WIDENED_LOSS = _Bounds(3, 1e-6, 1e-3), _Bounds(100, 1e-11, 1e-6)


def _rounded_up(value: float) -> float:
    unit = 10.0 ** math.floor(math.log10(value))
    return float(f"{math.ceil(value / unit) * unit:.1g}")


def _by_update(needed: Iterable[tuple[int, float]], updates: int) -> list[float]:
    """Never narrowing, since each is only an estimate."""
    widest = [0.0] * updates
    for update, distance in needed:
        if max(update, 1) <= updates:
            widest[max(update, 1) - 1] = max(widest[max(update, 1) - 1], distance)
    return list(accumulate(widest, max))


def _agreed(outcome: Outcome) -> int:
    return min([*(run.updates for run in outcome.runs), *(max(0, each.update - 1) for each in outcome.found)])


def measure_envelope(baseline: Trace, perturbed: list[Trace]) -> tuple[Envelope, str]:
    """For as many updates as it stays tight, with the reason why it ends there."""
    sketches, loss, widest = _SKETCHES, _LOSS, _ANY.rtol or 0
    if baseline.manifest.widened:  # Any wider, and a tensor that is all rounding error could count as a gap.
        sketches, loss, widest = _WIDENED_SKETCHES, _WIDENED_LOSS, _WIDENED_SKETCHES.tight
    outcomes = [compare(baseline, trace, modes.plain(Envelope({"": [widest]}))) for trace in perturbed]
    updates = min(_agreed(each) if each.complete else 0 for each in outcomes)
    needed = [(*key, distance) for each in outcomes for key, distance in each.tolerated.items()]
    stages = {}
    for stage in sorted({stage for _, stage, _ in needed} | {"loss"}):
        row = _by_update(((update, distance) for update, name, distance in needed if name == stage), updates)
        bounds = loss if stage == "loss" else sketches
        widths = (_rounded_up(max(bounds.least, bounds.margin * distance)) for distance in row)
        stages[stage] = list(takewhile(bounds.tight.__ge__, widths))
    tight, loosest = min((len(row), stage) for stage, row in stages.items())
    reasons = [each.reason for each in outcomes if each.reason and not each.complete]
    reasons += [text(seen) for each in outcomes for seen in each.findings]
    reason = reasons[0] if reasons and tight == updates else f"Rounding alone moves the stage '{loosest}' too far."
    return Envelope({stage: row[:tight] for stage, row in stages.items() if tight}), reason


def suggest_a_tolerance(outcome: Outcome) -> None:
    """For a difference in the last bits of an exact comparison: note a tolerance that has been tried, and passes."""
    a, b = (run.trace for run in outcome.runs)
    if outcome.verdict != "diverged" or outcome.format_1 or a.scheme != b.scheme:
        return
    if (distance := outcome.findings[0].distance) is None or distance >= LAST_BITS:
        return
    with outcome.explaining():
        wide = compare(a, b, modes.plain(_ANY))
        row = _by_update(((update, gap) for (update, _), gap in wide.tolerated.items()), _agreed(wide))
        if not (row := list(takewhile(_LOSS.tight.__ge__, row))):
            return
        rtol, whole = _rounded_up(max(2 * row[-1], 1e-7)), wide.passed and len(row) == wide.updates
        if compare(a, b, modes.plain(Tolerance(rtol), None if whole else len(row))).passed:
            outcome.add(ToleranceHint(f"--rtol {rtol:g}{'' if whole else f' --max-steps {len(row)}'} would pass."))
