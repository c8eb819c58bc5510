"""A comparator of `--equivalent`: each update's gaps, against what reruns on nearby weights show rounding to do.

Both runs are measured on the same weights, several times over. A fault repeats, and rounding does not.
"""

import math
from collections.abc import Iterable
from pathlib import Path
from statistics import median

from parity.compare.comparators import LIMIT, Moment, Rounding, Score, ScoredUpdate, Scoring
from parity.compare.output_scores import score_evaluations
from parity.compare.planning.resharding import ReshardingPlanner
from parity.compare.runs import ParamId
from parity.compare.scoring import Scorer, read_whole
from parity.trace.measures import read_measures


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


class NoiseFloor(Scoring):
    name = "noise-floor"

    @classmethod
    def measure(cls, planner: ReshardingPlanner, folders: list[tuple[Path, Path]], low_precision: bool) -> "NoiseFloor":
        """The first two folders are of the runs on the tape's own weights, and each further two on perturbed ones."""
        rounding = Rounding(values=2.0**-9, outputs=2.0**-9, losses=2e-2, low=True) if low_precision else Rounding()
        scorer, models = Scorer(planner.counterparts, rounding), planner.counterparts.sides
        pairs = zip(*(zip(*map(read_whole, both, models), strict=False) for both in folders), strict=False)
        updates = {
            n: scorer.update(each, planned) for (n, planned), each in zip(planner.updates.items(), pairs, strict=False)
        }
        for update in updates.values() if len(folders) == 1 else ():  # One pair shows no spread.
            exact = (item for item in update.moments.items() if not any(t.gap for t in item[1].tensors.values()))
            update.moments = dict(exact)
        _pool(updates.values())
        floor = cls(updates)
        floor.evaluations = score_evaluations(folders[0], floor)
        return floor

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
