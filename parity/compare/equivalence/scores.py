"""Scores two runs that were measured on the same weights, several times: a fault repeats, and rounding does not."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median

from parity.compare.equivalence import outputs
from parity.compare.equivalence.dealer import Dealer, Dealt
from parity.compare.equivalence.gaps import fitted_factor, score
from parity.compare.equivalence.wholes import Whole, less, unsynchronised, wholes
from parity.compare.floor import Floor, Habits, Judged, Score, Scores, Stage
from parity.trace.measures import Measures, read_measures

Ranks = list[Measures]
Both = tuple[Ranks, Ranks]
Tensors = dict[int, Whole]

_OF_ITSELF, _OF_THE_LARGEST = {False: 2.0**-21, True: 2.0**-9}, 1e-7
# Kernels work out Adam's corrections, and 1 - lr * decay, in single or in double precision, and that error repeats.
_OF_THE_STEP, _OF_THE_WEIGHT = {False: 2.0**-15, True: 2.0**-7}, {False: 2.0**-24, True: 2.0**-9}


def _stages(ranks: Ranks) -> dict[Stage, Tensors]:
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


def _raw_is_final(ranks: Ranks, runs: list[dict[Stage, Tensors]]) -> bool:
    """Clipping by hand shows as a norm that stays put when the weights move."""
    raw, applied = ([_norm(run[stage], run["before"]) for run in runs] for stage in ("raw", "applied"))
    if ranks[0].at_clip or not (all(raw) and all(applied)) or math.isclose(raw[0], applied[0], rel_tol=1e-5):
        return True
    return abs(applied[-1] / applied[0] - 1) < 0.1 * abs(raw[-1] / raw[0] - 1)


def _clips_by_shard(ranks: Ranks) -> bool:
    shares = []
    for rank in ranks:
        raw, applied = (sum(s.numbers()[0] for s in stage if s.piece) for stage in (rank.raw, rank.applied))
        shares += [applied / raw] if raw else []
    return len(shares) > 1 and max(shares) > 1.001 * min(shares)


def _habits(ranks: Ranks, runs: list[dict[Stage, Tensors]]) -> Habits:
    first = next(iter(ranks[0].passes), None)
    return Habits(
        unsynchronised([rank.applied for rank in ranks]),
        _raw_is_final(ranks, runs),
        _clips_by_shard(ranks),
        choices=first.choices if first else [],
        dropout=first.dropout if first else {},
        calls=first.calls if first else 0,
        batch_norm=ranks[0].batch_norm,
        uncompiled=ranks[0].uncompiled,
    )


class _Scorer:
    def __init__(self, dealer: Dealer, coarse: bool) -> None:
        self.dealer, self.coarse = dealer, coarse
        self.in_step = True
        """False once only one side has skipped a step, after which the optimizers' states differ."""

    def _floor(self, stage: Stage, number: int, norm: float, weight: float, largest: float) -> float:
        half = number in self.dealer.halves
        if stage == "step":
            return _OF_THE_STEP[half] * norm + _OF_THE_WEIGHT[half] * weight
        if stage == "before":
            return _OF_ITSELF[half] * norm
        return _OF_ITSELF[self.coarse] * norm + (0 if stage == "buffers" else _OF_THE_LARGEST * largest)

    def _scores(self, stage: Stage, runs: list[list[dict[Stage, Tensors]]]) -> Scores:
        first = runs[0][0]
        largest = max((whole.norm for whole in first[stage].values()), default=0.0)
        found, vectors = {}, []
        for number, other in self.dealer.tensors.items():
            pairs = [(a[stage].get(number), b[stage].get(other)) for a, b in runs]
            known = [whole for pair in pairs for whole in pair if whole]
            gradient = stage in ("raw", "applied") and (number in first["before"] or other in runs[0][1]["before"])
            if not known or not (gradient or (stage not in ("raw", "applied") and len(known) == 2 * len(pairs))):
                continue
            if len({len(whole.buckets) for whole in known}) > 1:  # A buffer that follows the batch's shape.
                continue
            nothing = Whole([0.0] * len(known[0].buckets), 0.0)  # No gradient counts as one of zeros.
            both = [(mine or nothing, theirs or nothing) for mine, theirs in pairs]
            norms, weight = (both[0][0].norm, both[0][1].norm), first["before"].get(number, nothing).norm
            vectors.append([(mine.buckets, theirs.buckets) for mine, theirs in both])
            found[number] = score(vectors[-1], self._floor(stage, number, max(norms), weight, largest), norms)
        scores = Scores(found)
        if stage in ("raw", "applied") and scores.faulty:
            scores.factor = fitted_factor(vectors, 0.2 if self.coarse else 0.01)
        return scores

    def update(self, pairs: Sequence[Both], dealt: Dealt) -> Judged:
        runs = [[_stages(ranks) for ranks in pair] for pair in pairs]
        mine, theirs = (_habits(pairs[0][side], [run[side] for run in runs]) for side in (0, 1))
        judged = Judged((mine, theirs))
        self.in_step = self.in_step and len(set(dealt.skipped)) == 1
        stages: list[Stage] = ["before", "step"] if self.in_step and not any(dealt.skipped) else []
        if dealt.same_examples and not any(dealt.skipped):
            stages += ["applied", "buffers", "raw"] if all(side["raw"] for side in runs[0]) else ["applied", "buffers"]
            shares = [
                [[ranks[place] for place in places] for ranks, places in zip(pair, dealt.leaders, strict=True)]
                for pair in pairs
            ]
            outputs.judge(judged, shares, self.coarse)
        scores = {stage: self._scores(stage, runs) for stage in stages}
        judged.stages = {
            s: each for s, each in scores.items() if len(pairs) > 1 or not any(t.gap for t in each.tensors.values())
        }
        return judged


def _pool(updates: Iterable[Judged]) -> None:
    """Two gaps can be alike by chance, above all in few numbers. So no spread counts as less than is usual for it."""
    history: dict[tuple[Stage, int], list[Score]] = {}
    for update in updates:
        for stage, scores in update.stages.items():
            usual = median(
                [each.spread / max(each.norms) for each in scores.tensors.values() if max(each.norms)] or [0]
            )
            for number, each in scores.tensors.items():
                each.spread = max(each.spread, 4 * usual * max(each.norms)) if each.small else each.spread
                history.setdefault((stage, number), []).append(each)
    for scores_of_one in history.values():
        shares = [each.spread / min(each.norms) for each in scores_of_one if 0 < min(each.norms) < math.inf]
        share, size = median(shares or [0]), median(each.spread for each in scores_of_one)
        for each in scores_of_one:
            each.spread = max(each.spread, min(share * min(each.norms), 4 * size), 2 * size if each.small else 0)


def is_coarse(*folders: Path) -> bool:
    return any(rank.coarse for folder in folders for ranks in read_measures(folder) for rank in ranks)


def starting_values(folder: Path) -> Tensors:
    found: Tensors = {}
    for ranks in read_measures(folder):
        found |= wholes(rank.starts for rank in ranks)
    return found


def measure_floor(dealer: Dealer, folders: list[tuple[Path, Path]], coarse: bool) -> Floor:
    """The first two folders are of the runs on the tape's own weights, and each further two on moved ones."""
    floor, scorer = Floor(coarse=coarse), _Scorer(dealer, coarse)
    pairs = (zip(read_measures(a), read_measures(b), strict=False) for a, b in folders)
    for (number, dealt), update in zip(dealer.updates.items(), zip(*pairs, strict=False), strict=False):
        floor.updates[number] = scorer.update(update, dealt)
        floor.unsure.update({number: dealt.unsure} if dealt.unsure else {})
    _pool(floor.updates.values())
    return floor
