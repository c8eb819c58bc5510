"""How small a fault a comparison by scores would have caught."""

from statistics import median

from parity.compare.comparators import LIMIT, Scoring
from parity.compare.outcome import Outcome
from parity.report.result import Sharpness

_LARGEST = 1e12
"""Stands for an infinite score, which JSON cannot hold."""


def sensitivity(outcome: Outcome, comparator: Scoring, widened: bool) -> Sharpness:
    updates = {number: scored for number in outcome.covered.scored if (scored := comparator.scores(number))}
    by_update: list[tuple[int, float]] = []
    by_layer: dict[str, float] = {}
    for number, scored in updates.items():
        final = all(side.raw_is_final for side in scored.sides)
        scores = [each for moment, each in scored.moments.items() if moment != "raw" or final]
        by_update.append((number + (outcome.resumed_after or 0), min(_LARGEST, max(each.highest for each in scores))))
        for tensor, score in (item for each in scores for item in each.tensors.items()):
            name = outcome.runs[0].name(tensor)
            layer = name.rpartition(".")[0] or name
            by_layer[layer] = max(by_layer.get(layer, 0.0), min(_LARGEST, score.value))
    shares = [scored.moments["applied"].sensitivity for scored in updates.values() if outcome.passed]
    highest = max((score for _, score in by_update), default=None)
    smallest = median(shares) if shares else None, max(shares, default=None)
    scores_by = by_update, list(by_layer.items())
    return Sharpness(LIMIT, highest, *smallest, *scores_by, comparator=comparator.name, widened=widened)
