"""What a check is given: the same rank of both runs, one micro-batch of it, or one update taken whole.

Two scripts that do the same thing may still hand their models other fields, or draw a model's boundary elsewhere.
So a difference in batches, modes or random state is a cause only where the numbers that follow from it differ too.
"""

import math
from statistics import median_low
from typing import Any, Literal

from parity.compare.comparators import LIMIT, Moment, ScoredUpdate, Scores
from parity.compare.context import Context
from parity.compare.counterparts import Counterparts
from parity.compare.evidence import Row
from parity.compare.matching import Matching
from parity.compare.runs import Rank
from parity.compare.sketches import Gap, gap, relative
from parity.trace.balance import balanced, elements, leading, median_element, median_tensor
from parity.trace.schema import NO_SKETCH, UNCHANGED, Field, Micro, Packed, Values

_LEAST_NOISE, _NOISE_MARGIN = 1e-4, 100
_NO_TENSORS = Values(UNCHANGED, NO_SKETCH, Packed([], b""))


def worst(gaps: list[Gap], what: str) -> dict[str, Any]:
    """What a finding says of the tensors that differ, furthest apart first. `what` names their norms."""
    rows = [[f"{what} of {gap.name or 'all tensors'}", *gap.norms] for gap in gaps[:3]]
    return {"subject": gaps[0].name or None, "distance": gaps[0].distance, "rows": rows}


class Pair:
    """The same rank of both runs, at the same update."""

    def __init__(self, a: Rank, b: Rank, context: Context) -> None:
        self.a, self.b, self.context = a, b, context
        self.sides = (a, b)
        self._matched = (0, 0), Matching([], [])
        self._groups: dict[tuple[int, int], tuple[object, object, dict[tuple[int, int], int]]] = {}

    def ordered(self, a_first: bool) -> tuple[Rank, Rank]:
        return (self.a, self.b) if a_first else (self.b, self.a)

    @property
    def _matching(self) -> Matching:
        counts = len(self.a.tensors), len(self.b.tensors)
        if counts != self._matched[0]:
            self._matched = counts, Matching(self.a.tensors, self.b.tensors)
        return self._matched[1]

    @property
    def tensors(self) -> dict[int, int]:
        """For each tensor number of `a`, its number in `b`."""
        return self._matching.numbers

    @property
    def twins(self) -> set[int]:
        return self._matching.twins

    @property
    def same_numbers(self) -> bool:
        return self._matching.same_numbers

    @property
    def optimizers(self) -> list[tuple[int, int]]:
        """The numbers of those that have made the same updates."""
        return list(self._groups)

    @property
    def groups(self) -> dict[tuple[int, int], int]:
        """Each pair of the current optimizers' parameter groups that have a tensor in common, with one such tensor."""
        mine, theirs = self.a.optimizer.group_of, self.b.optimizer.group_of
        key = self.a.optimizer.number, self.b.optimizer.number
        known = self._groups.get(key)
        if known is None or known[0] is not mine or known[1] is not theirs:
            common = [(n, other) for n, other in self.tensors.items() if n in mine and other in theirs]
            known = self._groups[key] = mine, theirs, {(mine[n], theirs[other]): n for n, other in reversed(common)}
        return known[2]

    @property
    def same_gradients(self) -> bool:
        return self.a.update.gradients.digest == self.b.update.gradients.digest

    @property
    def same_losses(self) -> bool:
        mine, theirs = ([micro.loss.digest for micro in side.update.micro] for side in self.sides)
        return mine == theirs

    @property
    def resumed(self) -> bool:
        """Whether the second run has taken up the first, from weights that it had."""
        return bool(self.context.resume_point and self.context.resume_point.exact)

    @property
    def resumes(self) -> bool:
        """Whether it does so with this update."""
        return self.resumed and self.a.updates == self.context.resumed_after + 1

    @property
    def takes_up(self) -> bool:
        """Whether this is the first step of one of the resumed run's optimizers."""
        return self.resumed and self.b.optimizer.taken_up == self.b.updates

    def unpaired(self, side: Rank) -> list[int]:
        """Its tensors that have no counterpart."""
        paired = set(self.tensors if side is self.a else self.tensors.values())
        return [number for number in range(len(side.tensors)) if number not in paired]

    def changes(self, moment: Literal["step", "buffers"]) -> list[Gap]:
        """The weights or the buffers that this update leaves apart, by the comparator's judgement."""
        a, b = self.a.update, self.b.update
        if moment == "step":
            return self.gaps(a.weights, b.weights, weights=True)
        return self.gaps(a.buffers or _NO_TENSORS, b.buffers or _NO_TENSORS)

    def gaps(self, a: Values, b: Values, one_sided: bool = False, weights: bool = False) -> list[Gap]:
        """The tensors that differ beyond the tolerance, furthest apart first.

        With `one_sided`, a tensor that only one side has here counts too.
        """
        return _find_gaps(self, a, b, one_sided, weights)


class PairOfParts(Pair):
    """Two ranks that each hold some part of a model."""

    def __init__(self, a: Rank, b: Rank, context: Context, counterparts: Counterparts) -> None:
        super().__init__(a, b, context)
        self._counterparts, self._numbers = counterparts, counterparts.between(a.number, b.number)

    @property
    def tensors(self) -> dict[int, int]:
        return {n: m for n, m in self._numbers.items() if n < len(self.a.tensors) and m < len(self.b.tensors)}

    def unpaired(self, side: Rank) -> list[int]:
        return [n for n in self._counterparts.unpaired(side is self.b, side.number) if n < len(side.tensors)]


def _balanced_gap(pair: Pair, a: Values, b: Values, weights: bool) -> tuple[float, bool] | None:
    """The distance between the stages with each tensor at unit norm, and whether the tolerance allows it."""
    found = []
    for side, values in zip(pair.sides, (a, b), strict=True):
        if values.detail:
            sizes = {number: elements(tensor.layout) for number, tensor in enumerate(side.tensors)}
            found.append(balanced(values.detail.summaries(), sizes, weights))
        elif values.balanced:
            found.append(list(values.balanced))
    if len(found) < 2 or found[0][0] != found[1][0] or not found[0][0]:
        return None
    (count, floor, *mine), (_, _, *theirs) = found
    tolerance, distance = pair.context.tolerance, gap(mine, theirs) / math.sqrt(count)
    return distance, distance <= (tolerance.rtol or 0) + ((tolerance.atol or 0) / floor if floor else 0)


def _jointly(pair: Pair, a: Values, b: Values, weights: bool) -> list[Gap]:
    context, whole = pair.context, Gap("", relative(a.sketch, b.sketch), [a.sketch[0], b.sketch[0]])
    if not context.tolerance:
        return [whole]
    each = _balanced_gap(pair, a, b, weights)
    masked = each and not math.isfinite(a.sketch[0]) and not math.isfinite(b.sketch[0])
    if not masked and not context.close(a.sketch, b.sketch, sum(elements(t.layout) for t in pair.a.tensors)):
        return [whole]
    if each is None:
        context.leave("small tensors beside large ones, which share one sketch in the baseline")
        return []
    whole.distance, allowed = each
    context.tolerate(whole.distance if allowed else 0.0)
    return [] if allowed else [whole]


def _find_gaps(pair: Pair, a: Values, b: Values, one_sided: bool, weights: bool) -> list[Gap]:
    if a.detail is None or b.detail is None:
        return [] if a.digest == b.digest else _jointly(pair, a, b, weights)
    # The joint digest knows a tensor by its starting value, so it misses a swap of two that start alike.
    if a.digest == b.digest and (not pair.twins or (a.detail == b.detail and pair.same_numbers)):
        return []
    mine, theirs = a.detail.summaries(), b.detail.summaries()
    found, differing = [], {}
    for number, (digest, sketch) in mine.items():
        other = theirs.pop(pair.tensors.get(number, -1), None)
        if a.digest == b.digest and number not in pair.twins:
            continue
        if other is None and one_sided:
            found.append(Gap(pair.a.name(number), 1.0, [sketch[0], None]))
        elif other and other[0] != digest:
            differing[number] = sketch, other[1], elements(pair.a.tensors[number].layout)
    if one_sided and a.digest != b.digest:
        found += [Gap(pair.b.name(number), 1.0, [None, sketch[0]]) for number, (_, sketch) in theirs.items()]

    # A tensor that is all rounding error, as a key bias's gradient is, may differ by as much as rounding explains in
    # a typical one. The weights that follow such a gradient wander further, and their steps are judged apart.
    noise = _NOISE_MARGIN * median_low([relative(x, y) for x, y, _ in differing.values()] or [0.0])
    noise, typical = max(noise, _LEAST_NOISE), median_tensor((x[0], size) for x, _, size in differing.values())
    parameters = {number for number in differing if weights and pair.a.tensors[number].kind == "parameter"}
    wandering = median_element((differing[number][0][0], differing[number][2]) for number in parameters)
    if math.isfinite(a.sketch[0]):
        wandering = min(wandering, a.sketch[0] / math.sqrt(sum(elements(pair.a.tensors[n].layout) for n in mine) or 1))
    for number, (x, y, size) in differing.items():
        rounding = typical if pair.context.tolerance.needed([0.0], [gap(x, y)], size, typical) <= noise else 0.0
        if not pair.context.close(x, y, size, wandering if number in parameters else rounding):
            found.append(Gap(pair.a.name(number), relative(x, y), [x[0], y[0]]))
    return sorted(found, key=lambda each: -each.distance)


def contents(fields: list[Field]) -> set[tuple[int, str]]:
    """Fields by content, whatever their names, order and reshaping."""
    return {(elements(field.layout), field.digest) for field in fields}


def agree(a: list[Field], b: list[Field]) -> bool:
    """Whether one side has all the other's fields."""
    mine, theirs = contents(a), contents(b)
    return mine <= theirs or theirs <= mine


def other_states(mine: dict[str, str], theirs: dict[str, str]) -> list[str]:
    """The random streams that both runs drew from, in other states."""
    return [name for name, state in mine.items() if theirs.get(name, state) != state]


def _layouts(fields: list[Field]) -> list[str]:
    return sorted(field.layout for field in fields)


def _outputs(a: Micro, b: Micro) -> Literal["same", "differ", "unknown"]:
    if not (a.calls and b.calls):
        return "unknown"
    if a.outputs and contents(a.outputs) == contents(b.outputs):
        return "same"
    if not a.last or not b.last:
        return "differ" if a.calls == b.calls else "unknown"
    if a.calls == b.calls:
        if (a.last, a.lasts) != (b.last, b.lasts):
            return "differ"
        return "unknown" if _layouts(a.outputs) == _layouts(b.outputs) else "same"
    mine, theirs = ({field.digest for field in micro.outputs} for micro in (a, b))
    if a.last[1] == b.last[1] or a.last[1] in theirs or b.last[1] in mine:
        return "same"
    return "unknown"


class MicroPair:
    """One micro-batch of a pair, and what can be said of it before any cause is named."""

    def __init__(self, pair: Pair, index: int) -> None:
        self.pair, self.context = pair, pair.context
        self.a, self.b = a, b = self.records = pair.a.update.micro[index], pair.b.update.micro[index]
        self.number = index + 1 if len(pair.a.update.micro) > 1 else None
        """Its place from 1, where the update has several."""
        self.both_called = bool(a.calls and b.calls)
        self.same_calls = self.both_called and a.calls == b.calls
        self.outputs = _outputs(a, b)
        self.loss_differs = a.loss.digest != b.loss.digest
        self.first = index == 0
        mine, theirs = a.input_fields(), b.input_fields()
        self.inputs_agree = bool(mine and theirs) and agree(mine, theirs)
        comparable = self.same_calls and bool(mine) and _layouts(mine) == _layouts(theirs)
        self.suspect = self.loss_differs or self.outputs == "differ" or (comparable and not self.inputs_agree)
        # Replay has put the other's outputs in place of these, so the loss cannot tell.
        self.suspect |= b.outputs_restored and self.same_calls and self.outputs == "unknown"
        self.forward_suspect = self.suspect and self.outputs != "same" and self.both_called

    @property
    def inputs_differ_first(self) -> bool:
        """Whether the inputs differ for a reason of their own: a later call's may come from an earlier call."""
        if self.same_calls and self.a.chain and self.b.chain:
            steps = zip(self.a.chain, self.b.chain, strict=False)
            first = next((place for place, (x, y) in enumerate(steps) if x != y), None)
            at_an_input = first is not None and first % 2 == 0
            return at_an_input and not self.inputs_agree
        if self.a.chain or self.b.chain:
            mine, theirs = self.a.input_fields(), self.b.input_fields()
            return not (contents(mine[:1]) <= contents(theirs) or contents(theirs[:1]) <= contents(mine))
        return not self.inputs_agree


class GlobalUpdate(Pair):
    """One update over all ranks, as the comparator has scored it. Its `a` and `b` are each run's first rank."""

    def __init__(self, context: Context, scored: ScoredUpdate) -> None:
        super().__init__(context.runs[0].active[0], context.runs[1].active[0], context)
        self.scored, self.observed, self.runs = scored, scored.sides, context.runs

    @property
    def judged(self) -> bool:
        """Whether both runs had the same examples, and a fault could not hide in the noise of their gradients."""
        return self.context.outcome.covered.scored[-1:] == [self.context.update]

    def changes(self, moment: Moment) -> list[Gap]:
        scores = self.scored.moments.get(moment)
        if not scores or (moment == "buffers" and not self.judged):
            return []
        faulty = ((self.runs[0].name(tensor), scores.tensors[tensor]) for tensor in scores.faulty)
        return [Gap(name, score.distance, [*score.norms]) for name, score in faulty]

    def gradient_gap(self) -> Scores | None:
        """The gradients before clipping, if they differ. A difference that the script undoes by hand is none."""
        raw, applied = self.scored.moments.get("raw"), self.scored.moments["applied"]
        updates = [rank.update for run in self.runs for rank in run.active]
        scaled = any(micro.loss.scale and not each.gradients.clip for each in updates for micro in each.micro)
        if raw and not raw.faulty:
            return None
        if raw and not scaled and all(side.raw_is_final for side in self.observed):
            return raw
        return applied if applied.faulty else None

    def proven_gap(self) -> Scores | None:
        return self.gradient_gap() if self.judged and not self.context.outcome.obstacle else None

    def measure(self, scores: Scores, *rows: Row) -> dict[str, Any]:
        """What every finding says of a gap in the gradients."""
        faulty = [scores.tensors[tensor] for tensor in scores.faulty]
        size = math.hypot(*(max(each.norms) for each in faulty))
        return {
            "distance": math.hypot(*(each.gap for each in faulty)) / (size or 1),
            "score": scores.highest,
            "limit": LIMIT,
            "subject": self.runs[0].name(scores.faulty[0]),
            "rows": [*rows, ["gradient norm", scores.norm(0), scores.norm(1)]],
        }

    def examples_at_once(self) -> list[int]:
        """For each side: how many go through its model together."""
        inputs = (next(filter(None, (micro.input_fields() for micro in run.micro_batches())), []) for run in self.runs)
        return [next(filter(None, (leading(field.layout) for field in fields)), 0) for fields in inputs]
