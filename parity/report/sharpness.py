"""How sharp a comparison by the measured floor has been."""

from statistics import median

from parity.compare.comparison import Comparison
from parity.compare.floor import LIMIT
from parity.report.result import Sharpness

_LARGEST = 1e12
"""Stands for an infinite score, which JSON cannot hold."""


def sharpness(comparison: Comparison) -> Sharpness:
    floor, rank = comparison.context.floor, comparison.context.runs[0].first
    assert floor and rank
    by_update: list[tuple[int, float]] = []
    by_layer: dict[str, float] = {}
    for number in floor.compared:
        stages = floor.updates[number].stages
        final = all(habits.raw_is_final for habits in floor.updates[number].habits)
        scores = [each for stage, each in stages.items() if stage != "raw" or final]
        by_update.append((number, min(_LARGEST, max(each.highest for each in scores))))
        for tensor, score in (item for each in scores for item in each.tensors.items()):
            layer = rank.name(tensor).rpartition(".")[0] or rank.name(tensor)
            by_layer[layer] = max(by_layer.get(layer, 0.0), min(_LARGEST, score.value))
    shares = [floor.updates[number].stages["applied"].sharpness for number in floor.compared]
    shares = shares if comparison.passed else []
    highest = max((score for _, score in by_update), default=None)
    return Sharpness(
        LIMIT, highest, median(shares) if shares else None, max(shares, default=None), by_update, list(by_layer.items())
    )
