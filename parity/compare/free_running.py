"""A comparator of `--equivalent`, for widened runs that go freely: each gap, against rounding and the gaps so far.

Rounding errors grow smoothly from one update to the next, and a fault is a jump.
"""

from dataclasses import replace
from pathlib import Path

from parity.compare.comparators import Moment, Rounding, ScoredUpdate, Scores, Scoring
from parity.compare.output_scores import score_evaluations
from parity.compare.planning.resharding import ReshardingPlanner
from parity.compare.runs import ParamId
from parity.compare.scoring import Scorer, read_whole

_LEAST: dict[Moment, float] = {"applied": 1e-10, "step": 1e-9, "before": 1e-13}
"""The shares that float64's rounding explains, through a deep model and Adam."""
_GROWTH = 20
"""What is allowed, over the widest gap so far."""
_NOISE = 1e-9
"""A gradient under this share of the largest has cancelled to nothing, as a key bias's does."""
_BLUNTEST = 1e-4
"""Runs that have drifted until a fault of this share would pass are judged no further."""


def _rounding(shares: dict[Moment, float]) -> Rounding:
    values, steps, weights = shares["applied"], shares["step"], shares["before"]
    return Rounding(
        values=values,
        of_the_largest=values / 100,
        least_of_a_buffer=values / 100,
        weights=weights,
        of_the_largest_weight=weights,
        steps=steps,
        of_the_largest_step=steps,
        step_of_weight=_LEAST["before"],
        outputs=values,
        losses=10 * values,
    )


def _largest(scores: Scores | None) -> float:
    return max((max(each.norms) for each in scores.tensors.values()), default=0.0) if scores else 0.0


def _grown(shares: dict[Moment, float], moments: dict[Moment, Scores]) -> dict[Moment, float]:
    """The shares for the next update. A step's gap stays in the weights, and theirs reaches the gradients."""
    grown = {name: share * max(1, _GROWTH * moments[name].highest) for name, share in shares.items()}
    moved = max((each.gap for each in moments["step"].tensors.values()), default=0) / (_largest(moments["before"]) or 1)
    grown["before"] = max(grown["before"], _GROWTH * moved)
    grown["applied"] = max(grown["applied"], grown["before"])
    grown["step"] = max(grown["step"], 10 * grown["applied"])
    return grown


class FreeRunning(Scoring):
    name = "widened"

    def __init__(self) -> None:
        super().__init__()
        self.gap = self.sensitivity = 0.0
        """Where they have parted: the gap that rounding does not explain, if any, and the least that would show."""
        self.rounded: list[dict[str, str]] = [{}, {}]
        """Up to there: each side's values that came to torch already rounded."""
        self._wandering: set[ParamId] = set()

    @property
    def drifted(self) -> bool:
        return not self.gap and self.sensitivity >= _BLUNTEST

    @classmethod
    def measure(cls, planner: ReshardingPlanner, folders: tuple[Path, Path], reshards: bool) -> "FreeRunning":
        """Unless the second run was given examples as the planner `reshards` them, its gradients alone tell."""
        self, shares, scorer = cls(), _LEAST, Scorer(planner.counterparts, Rounding())
        both = zip(*map(read_whole, folders, planner.counterparts.sides), strict=False)
        for (number, planned), pair in zip(planner.updates.items(), both, strict=False):
            for rounded, ranks in zip(self.rounded, pair, strict=True):
                rounded.update(item for rank in ranks for item in rank.rounded.items())
            scorer.rounding = _rounding(shares)
            scored = scorer.update([(pair[0], pair[1])], planned if reshards else replace(planned, same_examples=True))
            self.updates[number] = scored
            if scored.moments and not self._in_step(scored):
                self.parted = number
                break
            shares = _grown(shares, scored.moments) if scored.moments else shares
        self.evaluations = {} if self.parted else score_evaluations(folders, self)
        return self

    def _in_step(self, scored: ScoredUpdate) -> bool:
        moments = scored.moments
        applied = moments.get("applied")
        if not (applied and "step" in moments):
            moments.pop("step", None)
            return False
        # An optimizer may take whole steps from a gradient that is all rounding, which then reach no output.
        least = _NOISE * _largest(applied)
        noise = {tensor for tensor, each in applied.tensors.items() if 0 < max(each.norms) < least}
        self._wandering |= noise
        for scores, left_out in ((moments["step"], noise), (moments["before"], self._wandering)):
            scores.tensors = {tensor: each for tensor, each in scores.tensors.items() if tensor not in left_out}
        self.sensitivity = applied.sensitivity
        if faulty := [
            each for each in (moments["before"], applied, moments["step"], moments["buffers"]) if each.faulty
        ]:
            self.gap = faulty[0].distance
        if applied.faulty:
            # Clipping shrinks a gap in the gradients' scale to almost nothing.
            self.gap = (
                max(self.gap, moments["raw"].distance)
                if "raw" in moments and all(each.raw_is_final for each in scored.sides)
                else self.gap
            )
            del moments["step"]
        return not faulty and applied.sensitivity < _BLUNTEST
