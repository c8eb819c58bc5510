"""The comparator of `--equivalent`: each update's gaps, against what reruns on nearby weights show rounding to do.

Both runs are measured on the same weights, several times over. A fault repeats, and rounding does not.
"""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median

from parity.compare.comparators import LIMIT, Comparator, Moment, Observed, Score, ScoredUpdate, Scores
from parity.compare.output_scores import score_outputs
from parity.compare.planning.resharding import PlannedUpdate, ReshardingPlanner
from parity.compare.runs import ParamId
from parity.compare.wholes import Whole, fitted_factor, less, score, unsynchronised, wholes
from parity.trace.measures import Measures, read_measures

Ranks = list[Measures]
Both = tuple[Ranks, Ranks]
Tensors = dict[int, Whole]

_OF_ITSELF, _OF_THE_LARGEST = {False: 2.0**-21, True: 2.0**-9}, 1e-7
# Kernels work out Adam's corrections, and 1 - lr * decay, in single or in double precision, and that error repeats.
_OF_THE_STEP, _OF_THE_WEIGHT = {False: 2.0**-15, True: 2.0**-7}, {False: 2.0**-24, True: 2.0**-9}


def _moments(ranks: Ranks) -> dict[Moment, Tensors]:
    before, after = wholes(rank.before for rank in ranks), wholes(rank.after for rank in ranks)
    steps = {number: less(after[number].buckets, whole.buckets) for number, whole in before.items() if number in after}
    return {
        "before": before,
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


def _observed(ranks: Ranks, runs: list[dict[Moment, Tensors]], ids: list[ParamId]) -> Observed:
    first = next(iter(ranks[0].passes), None)
    return Observed(
        [ids[number] for number in unsynchronised([rank.applied for rank in ranks])],
        _raw_is_final(ranks, runs),
        _clips_by_shard(ranks),
        choices=first.choices if first else [],
        dropout=first.dropout if first else {},
        calls=first.calls if first else 0,
        batch_norm=ranks[0].batch_norm,
        uncompiled=ranks[0].uncompiled,
    )


class _Scorer:
    def __init__(self, planner: ReshardingPlanner, low_precision: bool) -> None:
        self.planner, self.low_precision = planner, low_precision
        self.in_step = True
        """False once only one side has skipped a step, after which the optimizers' states differ."""

    def _floor(self, moment: Moment, number: int, norm: float, weight: float, largest: float) -> float:
        half = number in self.planner.halves
        if moment == "step":
            return _OF_THE_STEP[half] * norm + _OF_THE_WEIGHT[half] * weight
        if moment == "before":
            return _OF_ITSELF[half] * norm
        return _OF_ITSELF[self.low_precision] * norm + (0 if moment == "buffers" else _OF_THE_LARGEST * largest)

    def _scores(self, moment: Moment, runs: list[list[dict[Moment, Tensors]]]) -> Scores:
        first = runs[0][0]
        largest = max((whole.norm for whole in first[moment].values()), default=0.0)
        found, vectors = {}, []
        for number, other in self.planner.tensors.items():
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
            found[self.planner.ids[0][number]] = score(vectors[-1], floor, norms)
        scores = Scores(found)
        if moment in ("raw", "applied") and scores.faulty:
            scores.factor = fitted_factor(vectors, 0.2 if self.low_precision else 0.01)
        return scores

    def update(self, pairs: Sequence[Both], planned: PlannedUpdate) -> ScoredUpdate:
        runs = [[_moments(ranks) for ranks in pair] for pair in pairs]
        mine, theirs = (
            _observed(pairs[0][side], [run[side] for run in runs], self.planner.ids[side]) for side in (0, 1)
        )
        scored = ScoredUpdate((mine, theirs), low_precision=self.low_precision, unsure=planned.unsure)
        self.in_step = self.in_step and len(set(planned.skipped)) == 1
        moments: list[Moment] = ["before", "step"] if self.in_step and not any(planned.skipped) else []
        if planned.same_examples and not any(planned.skipped):
            moments += ["applied", "buffers", "raw"] if all(side["raw"] for side in runs[0]) else ["applied", "buffers"]
            shares = [
                [[ranks[place] for place in places] for ranks, places in zip(pair, planned.leaders, strict=True)]
                for pair in pairs
            ]
            score_outputs(scored, shares, self.low_precision)
        scores = {moment: self._scores(moment, runs) for moment in moments}
        scored.moments = {
            s: each for s, each in scores.items() if len(pairs) > 1 or not any(t.gap for t in each.tensors.values())
        }
        return scored


def _pool(updates: Iterable[ScoredUpdate]) -> None:
    """Two gaps can be alike by chance, above all in few numbers. So no spread counts as less than is usual for it."""
    history: dict[tuple[Moment, ParamId], list[Score]] = {}
    for update in updates:
        for moment, scores in update.moments.items():
            usual = median(
                [each.spread / max(each.norms) for each in scores.tensors.values() if max(each.norms)] or [0]
            )
            for tensor, each in scores.tensors.items():
                each.spread = max(each.spread, 4 * usual * max(each.norms)) if each.small else each.spread
                history.setdefault((moment, tensor), []).append(each)
    for scores_of_one in history.values():
        shares = [each.spread / min(each.norms) for each in scores_of_one if 0 < min(each.norms) < math.inf]
        share, size = median(shares or [0]), median(each.spread for each in scores_of_one)
        for each in scores_of_one:
            each.spread = max(each.spread, min(share * min(each.norms), 4 * size), 2 * size if each.small else 0)


def in_low_precision(*folders: Path) -> bool:
    return any(rank.coarse for folder in folders for ranks in read_measures(folder) for rank in ranks)


def starting_values(folder: Path) -> Tensors:
    found: Tensors = {}
    for ranks in read_measures(folder):
        found |= wholes(rank.starts for rank in ranks)
    return found


class NoiseFloor(Comparator):
    verdict = "equivalent"

    def __init__(self, updates: dict[int, ScoredUpdate] | None = None) -> None:
        super().__init__()
        self.updates = updates or {}

    @classmethod
    def measure(cls, planner: ReshardingPlanner, folders: list[tuple[Path, Path]], low_precision: bool) -> "NoiseFloor":
        """The first two folders are of the runs on the tape's own weights, and each further two on perturbed ones."""
        scorer = _Scorer(planner, low_precision)
        pairs = zip(*(zip(read_measures(a), read_measures(b), strict=False) for a, b in folders), strict=False)
        updates = {
            n: scorer.update(each, planned) for (n, planned), each in zip(planner.updates.items(), pairs, strict=False)
        }
        _pool(updates.values())
        return cls(updates)

    def scores(self, update: int) -> ScoredUpdate | None:
        return self.updates.get(update)

    @property
    def borderline(self) -> bool:
        """Whether some moment's highest score is over the limit, but not by far."""
        highest: dict[Moment, float] = {}
        for moment, scores in (item for update in self.updates.values() for item in update.moments.items()):
            highest[moment] = max(highest.get(moment, 0.0), scores.highest)
        return any(LIMIT < each < 10 * LIMIT for each in highest.values())

    def begins_briefly(self, judged: list[int]) -> bool:
        """Whether the first gap in the gradients of those updates does not last for three of them.

        Rounding pushes some ReLU's input across zero in most updates, and now and then it does so to the same one
        on perturbed weights too. Such a gap repeats, until a further perturbation ends it.
        """
        moments = (self.updates[number].moments for number in judged)
        faulty = [any(each[name].faulty for name in each if name in ("raw", "applied")) for each in moments]
        return any(faulty) and faulty[faulty.index(True) :][:3] != [True] * 3
