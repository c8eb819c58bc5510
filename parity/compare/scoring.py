"""Scores one update from what both runs have measured of it. A comparator says how much rounding there is."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from msgspec import structs

from parity.compare.comparators import Moment, Observed, Rounding, ScoredUpdate, Scores
from parity.compare.counterparts import Counterparts, WholeModel
from parity.compare.output_scores import score_outputs
from parity.compare.planning.resharding import PlannedUpdate
from parity.compare.wholes import Whole, fitted_factor, less, score, unsynchronised, wholes
from parity.trace.measures import Measures, Pass, read_measures

Ranks = list[Measures]
Both = tuple[Ranks, Ranks]
Tensors = dict[int, Whole]

_OF_HALF_WEIGHTS, _OF_HALF_STEPS = 2.0**-9, 2.0**-7


def read_whole(folder: Path, model: WholeModel) -> Iterator[Ranks]:
    """Each update's measures, with every tensor known by its place in the whole model."""
    for ranks in read_measures(folder):
        for rank, numbers in zip(ranks, model.numbers.values(), strict=False):
            for name in ("starts", "before", "used", "after", "raw", "applied"):
                known = (each for each in getattr(rank, name) if each.number in numbers)
                setattr(rank, name, [structs.replace(each, number=numbers[each.number]) for each in known])
        yield ranks


def starting_values(folder: Path, model: WholeModel) -> Tensors:
    found: Tensors = {}
    for ranks in read_whole(folder, model):
        found |= wholes(rank.starts for rank in ranks)
    return found


def moments_of(ranks: Ranks) -> dict[Moment, Tensors]:
    before, after = wholes(rank.before for rank in ranks), wholes(rank.after for rank in ranks)
    steps = {number: less(after[number].buckets, whole.buckets) for number, whole in before.items() if number in after}
    return {
        "before": before | wholes(rank.used for rank in ranks),
        "raw": wholes((rank.raw for rank in ranks), averaged=True),
        "applied": wholes((rank.applied for rank in ranks), averaged=True),
        "step": {number: Whole(step, math.hypot(*step)) for number, step in steps.items()},
        "buffers": {number: whole for number, whole in after.items() if number not in before},
    }


def _norm(tensors: Tensors, numbers: Iterable[int]) -> float:
    return math.hypot(*(tensors[number].norm for number in numbers if number in tensors))


def _raw_is_final(ranks: Ranks, runs: list[dict[Moment, Tensors]]) -> bool:
    """Clipping by hand shows as a norm that stays put when the weights move."""
    raw, applied = ([_norm(run[moment], run["before"]) for run in runs] for moment in ("raw", "applied"))
    if ranks[0].at_clip or not (all(raw) and all(applied)) or math.isclose(raw[0], applied[0], rel_tol=1e-5):
        return True
    return abs(applied[-1] / applied[0] - 1) < 0.1 * abs(raw[-1] / raw[0] - 1)


def _clips_by_shard(ranks: Ranks) -> bool:
    shares = []
    for rank in ranks:
        raw, applied = (sum(s.numbers()[0] for s in moment if s.piece) for moment in (rank.raw, rank.applied))
        shares += [applied / raw] if raw else []
    return len(shares) > 1 and max(shares) > 1.001 * min(shares)


def _dropout(stages: list[Pass]) -> dict[str, int]:
    """Where ranks hold other layers, it is not known which places they have in common."""
    return stages[0].dropout if len(stages) == 1 else {rate: 0 for each in stages for rate in each.dropout}


def _observed(ranks: Ranks, runs: list[dict[Moment, Tensors]], model: WholeModel) -> Observed:
    stages = [each for rank in (ranks if model.split else ranks[:1]) for each in rank.passes[:1]]
    with_loss = [place for place, rank in enumerate(ranks) if any(each.from_a_loss for each in rank.passes)]
    return Observed(
        [model.ids[number] for number in unsynchronised([rank.applied for rank in ranks])],
        _raw_is_final(ranks, runs),
        _clips_by_shard(ranks),
        choices=next((each.choices for rank in ranks for each in rank.passes[:1] if each.choices), []),
        dropout=_dropout(stages),
        calls=stages[0].calls if stages else 0,
        batch_norm=any(rank.batch_norm for rank in ranks),
        uncompiled=ranks[0].uncompiled,
        last_stage=with_loss if len(with_loss) < len(ranks) else [],
    )


class Scorer:
    def __init__(self, counterparts: Counterparts, rounding: Rounding) -> None:
        self.counterparts, self.rounding = counterparts, rounding
        self.in_step = True
        """False once only one side has skipped a step, after which the optimizers' states differ."""

    def _floor(self, moment: Moment, number: int, norm: float, weight: float, largest: float) -> float:
        rounding, half = self.rounding, number in self.counterparts.halves
        if moment == "step" and half:
            return _OF_HALF_STEPS * norm + _OF_HALF_WEIGHTS * weight
        if moment == "step":
            return rounding.steps * norm + rounding.of_the_largest_step * largest + rounding.step_of_weight * weight
        if moment == "before":
            return (
                _OF_HALF_WEIGHTS * norm if half else rounding.weights * norm + rounding.of_the_largest_weight * largest
            )
        least = rounding.least_of_a_buffer if moment == "buffers" else rounding.of_the_largest * largest
        return rounding.values * norm + least

    def _scores(self, moment: Moment, runs: list[list[dict[Moment, Tensors]]]) -> Scores:
        first = runs[0][0]
        largest = max((whole.norm for whole in first[moment].values()), default=0.0)
        found, vectors = {}, []
        for number, other in self.counterparts.tensors.items():
            pairs = [(a[moment].get(number), b[moment].get(other)) for a, b in runs]
            known = [whole for pair in pairs for whole in pair if whole]
            gradient = moment in ("raw", "applied") and (number in first["before"] or other in runs[0][1]["before"])
            if not known or not (gradient or (moment not in ("raw", "applied") and len(known) == 2 * len(pairs))):
                continue
            if len({len(whole.buckets) for whole in known}) > 1:  # A buffer that follows the batch's shape.
                continue
            nothing = Whole([0.0] * len(known[0].buckets), 0.0)  # No gradient counts as one of zeros.
            both = [(mine or nothing, theirs or nothing) for mine, theirs in pairs]
            norms, weight = (both[0][0].norm, both[0][1].norm), first["before"].get(number, nothing).norm
            vectors.append([(mine.buckets, theirs.buckets) for mine, theirs in both])
            floor = self._floor(moment, number, max(norms), weight, largest)
            found[self.counterparts.sides[0].ids[number]] = score(vectors[-1], floor, norms)
        scores = Scores(found)
        if moment in ("raw", "applied") and scores.faulty:
            scores.factor = fitted_factor(vectors, 0.2 if self.rounding.low else 0.01)
        return scores

    def update(self, pairs: Sequence[Both], planned: PlannedUpdate) -> ScoredUpdate:
        runs = [[moments_of(ranks) for ranks in pair] for pair in pairs]
        mine, theirs = (
            _observed(pairs[0][side], [run[side] for run in runs], self.counterparts.sides[side]) for side in (0, 1)
        )
        scored = ScoredUpdate((mine, theirs), rounding=self.rounding, unsure=planned.unsure)
        self.in_step = self.in_step and len(set(planned.skipped)) == 1
        moments: list[Moment] = ["before", "step"] if self.in_step and not any(planned.skipped) else []
        if planned.same_examples and not any(planned.skipped):
            moments += ["applied", "buffers", "raw"] if all(side["raw"] for side in runs[0]) else ["applied", "buffers"]
            shares = [
                [[ranks[place] for place in places] for ranks, places in zip(pair, planned.leaders, strict=True)]
                for pair in pairs
            ]
            score_outputs(scored, shares)
        scored.moments = {moment: self._scores(moment, runs) for moment in moments}
        return scored
