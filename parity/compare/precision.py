"""Faults of precision, which widening hides: each side's real first updates, against its own widened run.

No error is too large in itself, since that depends on the model. One side's is too large beside the other's.
"""

import math
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from parity.compare.counterparts import Counterparts, WholeModel
from parity.compare.evidence import Evidence, found
from parity.compare.outcome import Outcome, Reach
from parity.compare.runs import Run
from parity.compare.scoring import Ranks, moments_of, read_whole
from parity.trace.reader import Trace
from parity.trace.schema import Micro

_FLOAT32, _TF32 = 2.0**-23, 2.0**-10
_TIMES = 4
"""So many times the other side's error is a fault, once each is taken over its own type's epsilon."""
_HARMLESS = {"outputs": (2e-5, 0.0), "gradients": (1e-2, 0.3)}
"""In full precision and in low. Rounding pushes a few values across a kink, or a token to another expert."""
_UNLIKE = (1e-3, 0.5)
"""Likewise the error of the outputs past which a widened run no longer stands for the real one."""
_MOST, _NEARLY_ALL, _ENOUGH = 0.8, 0.95, 100
"""The share of the outputs whose error counts, and the share that does where both sides have enough of one type."""
_STALLED, _LEAST_ELEMENTS, _NOISE = 0.5, 8, 1e-6


def _samples(ranks: Ranks) -> dict[str, list[list[float]]]:
    found: dict[str, list[list[float]]] = {}
    for output in (output for rank in ranks for each in rank.passes for output in each.outputs):
        found.setdefault(output.name, []).extend(output.sample)
    return found


def _output_errors(real: Ranks, wide: Ranks) -> list[float]:
    """Of each sampled vector, in rising order, for the output that is furthest off."""
    found: dict[str, list[tuple[float, float]]] = {}
    mine, theirs = _samples(real), _samples(wide)
    for name in (name for name in mine if len(mine[name]) == len(theirs.get(name, ()))):
        both = ((math.dist(p, q), math.hypot(*q)) for p, q in zip(mine[name], theirs[name], strict=True))
        found[name] = [each for each in both if math.isfinite(sum(each))]
    sizes = {name: _at(sorted(size for _, size in pairs), _MOST) for name, pairs in found.items() if pairs}
    errors = [sorted(gap / size for gap, _ in found[name]) for name, size in sizes.items() if size]
    return max(errors, key=lambda each: _at(each, _MOST), default=[])


def _at(rising: list[float], share: float) -> float:
    return rising[int(share * len(rising))]


def _examples(micro: Micro) -> list[object]:
    """As far as they do not depend on the type of floats."""
    whole_numbers = [each.digest for each in micro.batch_fields() + micro.input_fields() if "float" not in each.layout]
    return [*whole_numbers, *(batch.indices for batch in micro.batches)]


def _draws_floats(micro: Micro) -> bool:
    return bool(micro.rng or (micro.drawn and any("float" in each.layout for each in micro.input_fields())))


@dataclass
class RealStart:
    """How far one side's real first updates are from its widened ones."""

    run: Run
    epsilon: float = _FLOAT32
    """Of the narrowest type that it computes in."""
    errors: dict[str, float] = field(default_factory=dict)
    """Of the outputs and the gradients in the first update, as shares of their size."""
    vectors: list[float] = field(default_factory=list)
    """The error of each sampled output, in rising order."""
    steps: dict[int, tuple[float, float]] = field(default_factory=dict)
    """By place: the norms of a tensor's real steps and of its widened ones, summed."""
    unlike: str | None = None
    """Why the two runs had other inputs, so that their gap shows nothing."""
    other_course: int | None = None
    """The update that the real run makes from another number of backward passes, as when it skips a step for a NaN."""

    @property
    def low(self) -> bool:
        return self.epsilon > _FLOAT32

    @property
    def far(self) -> bool:
        return not self.unlike and self.errors.get("outputs", 0) > _UNLIKE[self.low]

    @classmethod
    def measure(cls, traces: tuple[Trace, Trace], folders: tuple[Path, Path], model: WholeModel) -> "RealStart":
        """Of the real run and the widened one, whose measures are in `folders`."""
        self, wide, draws = cls(Run(traces[0])), Run(traces[1]), False
        for mine, theirs in zip(*(read_whole(folder, model) for folder in folders), strict=False):
            self.run.advance(), wide.advance()
            tf32 = _TF32 if any(rank.coarse for rank in mine) else 0.0
            self.epsilon = max(self.epsilon, tf32, *(rank.coarsest for rank in theirs))
            if list(map(_examples, self.run.micro_batches())) != list(map(_examples, wide.micro_batches())):
                self.unlike = "it takes other examples when it is widened"
                passes = [sum(1 for _ in run.micro_batches()) for run in (self.run, wide)]
                self.other_course = self.run.updates if passes[0] != passes[1] and all(passes) else None
                break
            draws = draws or any(map(_draws_floats, self.run.micro_batches()))
            self._add(mine, theirs)
        if draws and self.low and self.errors.get("outputs", 0) > _TIMES * self.epsilon:
            self.unlike = "the random numbers that it draws may depend on their type"
        self.run.read_to_the_end()
        return self

    def _add(self, mine: Ranks, theirs: Ranks) -> None:
        real, wide = moments_of(mine), moments_of(theirs)
        if "outputs" not in self.errors and (errors := _output_errors(mine, theirs)):
            self.vectors, self.errors["outputs"] = errors, _at(errors, _MOST)
        if any(rank.update.skipped for rank in self.run.active):  # A gradient scaler is still finding its scale.
            return
        gradients = {n: (real["applied"][n], each) for n, each in wide["applied"].items() if n in real["applied"]}
        if self.run.updates == 1 and (size := math.hypot(*(each.norm for _, each in gradients.values()))):
            self.errors["gradients"] = (
                math.hypot(*(math.dist(x.buckets, y.buckets) for x, y in gradients.values())) / size
            )
        least = _NOISE * max((each.norm for _, each in gradients.values()), default=0.0)
        for place, step in wide["step"].items():
            if place in real["step"] and place in gradients and gradients[place][1].norm > least:
                so_far = self.steps.get(place, (0.0, 0.0))
                if len(step.buckets) >= _LEAST_ELEMENTS and step.norm:
                    self.steps[place] = so_far[0] + real["step"][place].norm, so_far[1] + step.norm


def allowed_error(own: RealStart, other: RealStart, what: str) -> float:
    scaled = max(other.errors[what], other.epsilon / 4) * max(1.0, own.epsilon / other.epsilon)
    return max(_TIMES * scaled, _HARMLESS[what][own.low])


def _not_finite(starts: list[RealStart], _: Counterparts) -> Evidence | None:
    lost = [start.run for start in starts if start.run.not_finite]
    first_lost = bool(starts[0].run.not_finite)
    return found("precision", "not-finite", first=first_lost, update=lost[0].not_finite) if len(lost) == 1 else None


def _too_far(own: RealStart, other: RealStart) -> tuple[str, float, float] | None:
    """What is, and each side's error."""
    for what in _HARMLESS:
        if what in own.errors and what in other.errors and own.errors[what] > allowed_error(own, other, what):
            return what, own.errors[what], other.errors[what]
    if own.epsilon == other.epsilon and min(len(own.vectors), len(other.vectors)) >= _ENOUGH:
        some, worst = _at(own.vectors, _NEARLY_ALL), other.vectors[-1]
        if some > max(_TIMES * worst, allowed_error(own, other, "outputs")):
            return "outputs", some, worst
    return None


def far_from_widened(starts: list[RealStart], gap: float) -> list[int]:
    """The sides whose widened run is so unlike their real one that this could make such a gap in the gradients."""
    odd = (side for side in (0, 1) if starts[side].far or _too_far(starts[side], starts[1 - side]))
    return [side for side in odd if not starts[side].unlike and starts[side].errors.get("gradients", 0) > gap / 2]


def _further_off(starts: list[RealStart], _: Counterparts) -> Evidence | None:
    for order in (1, -1):
        if far := _too_far(*starts[::order]):
            what, *errors = far
            row = [f"error of the real {what}", *(float(f"{error:.2g}") for error in errors[::order])]
            return found(
                "precision", "further-off", what=what, first=order == 1, rows=[row], update=1, distance=errors[0]
            )
    return None


def _stalled(starts: list[RealStart], counterparts: Counterparts) -> Evidence | None:
    a, b = starts
    shares = {
        places: [real / wide for real, wide in (a.steps[places[0]], b.steps[places[1]])]
        for places in counterparts.tensors.items()
        if places[0] in a.steps and places[1] in b.steps
    }
    for side, model in enumerate(counterparts.sides):
        slow = [
            p
            for p, both in shares.items()
            if both[1 - side] > _STALLED and both[side] < _STALLED * min(both[1 - side], 1)
        ]
        slow.sort(key=lambda places: shares[places][side])
        if not slow:
            continue
        names = [model.run.name(model.ids[places[side]]) for places in slow]
        rows = [
            [f"share of its steps that {name} takes", *(round(share, 2) for share in shares[places])]
            for name, places in islice(zip(names, slow, strict=True), 3)
        ]
        number = model.tensors[slow[0][side]].number
        layouts = (
            rank.tensors[number].layout for rank in starts[side].run.ranks.values() if number < len(rank.tensors)
        )
        seen = found("precision", "stalled", count=len(slow), of=len(shares), dtype=next(layouts).partition("[")[0])
        return seen.but(first=not side, subject=names[0], rows=rows, update=1)
    return None


def check_precision(outcome: Outcome, starts: list[RealStart], counterparts: Counterparts) -> None:
    """Add what the real runs show to the outcome of the widened ones."""
    for start, who in zip(starts, outcome.sides, strict=True):
        if start.unlike:
            outcome.leave(f"the precision of {who}, since {start.unlike}", Reach.RUN)
    checks = (_not_finite,) if any(start.unlike for start in starts) else (_not_finite, _further_off, _stalled)
    if seen := next(filter(None, (check(starts, counterparts) for check in checks)), None):
        side, other = outcome.sides if seen.facts["first"] else outcome.sides[::-1]
        outcome.add(seen.but(side=side, other=other, sides=outcome.sides))
    elif all(start.run.not_finite for start in starts):
        outcome.doubt("In their real types, both runs reach NaN or infinity.")
    elif starts[0].other_course != starts[1].other_course:
        start, who = next(each for each in zip(starts, outcome.sides, strict=True) if each[0].other_course)
        outcome.doubt(
            f"In float64 the runs agree. In its real types {who} makes update {start.other_course} from another "
            "number of backward passes, as when it skips a step for a NaN. Compare them without --equivalent."
        )
    if not all("outputs" in start.errors for start in starts):
        outcome.leave("the precision of the outputs, which could not be read alike in float64", Reach.RUN)
    if not all(start.steps for start in starts):
        outcome.leave("whether the real types let the weights move, since the first updates move none", Reach.RUN)
    updates = min(start.run.updates for start in starts)
    outcome.leave(f"what the real types do after update {updates}, and in evaluation and saved files", Reach.RUN)
