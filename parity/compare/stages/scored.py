"""With --equivalent: the gradients and the step decide, and the outputs and the loss tell where a gap arose."""

import math
from typing import Any

from parity.compare.closeness import apart, relative
from parity.compare.context import Context
from parity.compare.evidence import Evidence, Row, Who
from parity.compare.floor import LIMIT, Judged, Scores, Stage
from parity.compare.pairing.pair import Pair
from parity.compare.runs import Run
from parity.compare.stages import gradients
from parity.compare.stages.accumulation import OtherZeroing
from parity.compare.stages.dealt import gradient_gap, judged, micros
from parity.compare.stages.forward import OtherBuffers
from parity.compare.stages.modes import InEvalMode
from parity.compare.stages.optimizer import OtherStep
from parity.trace.balance import leading

_OUTPUT_LIMIT = 2 * LIMIT
"""An output is one short sketch, whose score scatters more than a tensor's."""
_SAME_LOSS = {False: 2e-5, True: 2e-2}


class Repeats(Evidence):
    """A gap in the gradients that repeats on nearby weights."""

    gap: float
    score: float

    def measure(self) -> str:
        score = (
            f", at a score of {self.score:,.0f} where rounding stays under {LIMIT:g}" if self.score < math.inf else ""
        )
        return f"The gradients differ {apart(self.gap)}, most clearly those of {self.subject}{score}."


class OtherOutputs(Repeats):
    cause = "forward"

    def sentence(self, a: Who, b: Who) -> str:
        return f"From the same weights and examples, the models give other outputs. {self.measure()}"


class BatchStatistics(Repeats):
    cause = "forward"
    sizes: tuple[int, int]

    def sentence(self, a: Who, b: Who) -> str:
        return (
            f"Batch norm takes its statistics over {self.sizes[0]} examples in {a}, and over {self.sizes[1]} in {b}: "
            f"each rank and micro-batch has its own. {self.measure()}"
        )


class MeanOfMeans(Repeats):
    cause = "loss"
    counts: list[int]

    def sentence(self, a: Who, b: Who) -> str:
        listed = ", ".join(map(str, self.counts[:8])) + (" and more" if len(self.counts) > 8 else "")
        return (
            f"{self.side} takes a mean of means: its micro-batches count alike, though they have {listed} tokens or "
            f"labels. Weighted by those counts, they would agree. {self.measure()}"
        )


class InBatchNegatives(Repeats):
    cause = "loss"
    choices: tuple[int, int]

    def sentence(self, a: Who, b: Who) -> str:
        return (
            f"The loss chooses among {self.choices[0]} candidates in {a}, and among {self.choices[1]} in {b}: "
            f"in-batch negatives come only from the same rank and micro-batch. {self.measure()}"
        )


class OtherScale(Repeats):
    cause = "loss"
    factor: float
    like: list[str]

    def sentence(self, a: Who, b: Who) -> str:
        size = f"{self.factor:.4g} times larger" if self.factor > 1 else f"{1 / self.factor:.4g} times smaller"
        how = "left undivided" if self.factor > 1 else "divided once too often"
        like = f", as when the loss is {how} by the number of {' or '.join(self.like)}" if self.like else ""
        return f"Every gradient of {self.side} is {size}{like}."


class OtherLoss(Repeats):
    cause = "loss"
    outputs_agree: bool

    def sentence(self, a: Who, b: Who) -> str:
        first = "The models' outputs agree, but the losses do not." if self.outputs_agree else "The losses differ."
        return f"{first} {self.measure()}"


class OtherBackward(Repeats):
    cause = "gradient"

    def sentence(self, a: Who, b: Who) -> str:
        return f"No difference shows in the outputs or the losses. {self.measure()}"


class ClipsByShard(Evidence):
    cause = "clipping"

    def sentence(self, a: Who, b: Who) -> str:
        return f"Each rank of {self.side} clips by the norm of its own shard, and not by that of the whole gradient."


class OtherGivenWeights(Evidence):
    cause = "optimizer"

    def sentence(self, a: Who, b: Who) -> str:
        return (
            f"Both runs were given the same {self.subject}, and by the step its values differ {apart(self.distance)}."
        )


def _name(context: Context, number: int) -> str:
    return context.runs[0].active[0].name(number)


def _rows(context: Context, scores: Scores, what: str) -> list[Row]:
    return [[f"{what} of {_name(context, number)}", *scores.tensors[number].norms] for number in scores.faulty[:3]]


def _facts(context: Context, scores: Scores, *rows: Row) -> dict[str, Any]:
    worst = scores.faulty[0]
    gap = math.hypot(*(scores.tensors[number].gap for number in scores.faulty))
    whole = gap / (math.hypot(*(max(scores.tensors[number].norms) for number in scores.faulty)) or 1)
    return {
        "gap": whole,
        "distance": whole,
        "score": scores.highest,
        "subject": _name(context, worst),
        "rows": [*rows, ["gradient norm", scores.norm(0), scores.norm(1)]],
    }


def _examples_at_once(run: Run) -> int:
    fields = next((fields for micro in micros(run) if (fields := micro.input_fields())), [])
    return next(filter(None, (leading(field.layout) for field in fields)), 0)


def given_weights(context: Context) -> Evidence | None:
    update, alignment = judged(context), context.alignment
    if not (update and alignment and (scores := update.stages.get("before")) and scores.faulty):
        return None
    name = _name(context, scores.faulty[0])
    if context.update == 1:
        alignment.obstruct(f"{name} cannot be given: it is made or changed only once training has begun")
        return None
    distance = scores.tensors[scores.faulty[0]].distance
    return OtherGivenWeights(subject=name, distance=distance, rows=_rows(context, scores, "norm"))


def _gap(context: Context) -> tuple[Judged, Scores] | None:
    update, scores = judged(context), gradient_gap(context)
    return (update, scores) if update and scores and context.alignment and not context.alignment.obstacle else None


def forward(context: Context) -> Evidence | None:
    if not (found := _gap(context)):
        return None
    update, scores = found
    frozen = [next((micro.modes for micro in micros(run) if micro.modes.norm_off), None) for run in context.runs]
    if update.habits[0].batch_norm != update.habits[1].batch_norm and (modes := frozen[update.habits[0].batch_norm]):
        name = modes.eval if isinstance(modes.eval, str) else None
        return InEvalMode(None, side=context.sides[update.habits[0].batch_norm], subject=name)
    sizes, differ = tuple(map(_examples_at_once, context.runs)), update.outputs and update.outputs.value > _OUTPUT_LIMIT
    split = sizes.index(min(sizes))
    if (
        sizes[0] != sizes[1]
        and update.habits[split].batch_norm
        and (differ or not (scores.factor or update.mean_of_means))
    ):
        facts = _facts(context, scores, ["examples in a forward pass", *sizes])
        return BatchStatistics(sizes=(sizes[0], sizes[1]), side=context.sides[split], **facts)
    return OtherOutputs(**_facts(context, scores)) if differ else None


def _whole_loss(run: Run) -> float:
    return sum(micro.loss.value for micro in micros(run)) / len(run.active)


def _zeroing(context: Context) -> Evidence | None:
    """A sharded run may keep a window's earlier gradients out of sight."""
    left = [any(rank.update.micro[0].kept for rank in run.active if rank.update.micro) for run in context.runs]
    if left[0] != left[1]:
        return OtherZeroing(1, side=context.sides[left[1]])
    for run in context.runs:
        window = run.active[0].update.micro
        if not run.active[0].sharded and len(window) > 1 and not any(micro.kept for micro in window[1:]):
            return OtherZeroing(2, side=run.who)
    return None


def _other_scale(context: Context, scores: Scores, row: Row, same_loss: bool) -> Evidence:
    assert scores.factor
    counts = [{"ranks": len(run.active), "micro-batches": len(run.active[0].update.micro)} for run in context.runs]
    side = 0 if math.prod(counts[0].values()) > math.prod(counts[1].values()) else 1
    factor = scores.factor if side else 1 / scores.factor
    ratio = max(factor, 1 / factor)
    like = [name for name, count in counts[side].items() if count > 1 and math.isclose(ratio, count, rel_tol=0.02)]
    unsure = ["gradient-sync"] if same_loss or "ranks" in like else []
    return OtherScale(
        factor=factor, like=like, side=context.sides[side], alternatives=unsure, **_facts(context, scores, row)
    )


def loss(context: Context) -> Evidence | None:
    if not (found := _gap(context)):
        return None
    assert context.floor
    (update, scores), losses = found, list(map(_whole_loss, context.runs))
    (a, b), row = update.habits, ["loss of the whole update", *losses]
    same_loss = relative(losses[:1], losses[1:]) < _SAME_LOSS[context.floor.coarse]
    if scores.factor:
        return _other_scale(context, scores, row, same_loss)
    if update.mean_of_means:
        side = 1 if update.mean_of_means[1] else 0
        counts = ["counts", *(" + ".join(map(str, habits.counts[:8])) for habits in update.habits)]
        return MeanOfMeans(
            counts=update.habits[side].counts, side=context.sides[side], **_facts(context, scores, counts, row)
        )
    sizes = list(map(_examples_at_once, context.runs))
    for mine, theirs in zip(a.choices, b.choices, strict=False):
        if mine != theirs and mine * sizes[1] == theirs * sizes[0]:
            facts = _facts(context, scores, row)
            return InBatchNegatives(choices=(mine, theirs), side=context.sides[theirs < mine], **facts)
    turned = update.output_gradient is not None and update.output_gradient.value > _OUTPUT_LIMIT
    if (same_loss and not turned) or "forward" in context.causes:
        return None
    agree = update.outputs is not None and not update.after_layers and not context.floor.coarse
    rows = (
        [["outputs that reach the loss", sum(a.counts), sum(b.counts)]]
        if a.counts and b.counts and sum(a.counts) != sum(b.counts)
        else []
    )
    swapped = any(micro.swapped and micro.swapped.changed for micro in micros(context.runs[1]))
    unsure = [*([] if agree else ["forward"]), *(["data-content"] if swapped else [])]
    return OtherLoss(outputs_agree=agree, alternatives=unsure, **_facts(context, scores, row, *rows))


def backward(context: Context) -> Evidence | None:
    if not (found := _gap(context)):
        return None
    assert context.floor
    unsure = ["forward", "loss"] if context.floor.coarse or found[0].outputs is None else []
    return _zeroing(context) or OtherBackward(alternatives=unsure, **_facts(context, found[1]))


def clipping(context: Context) -> Evidence | None:
    update, floor = judged(context), context.floor
    if not (update and floor and floor.compared[-1:] == [context.update]):
        return None
    pair = Pair(context.runs[0].active[0], context.runs[1].active[0], context)
    both = [side.update.gradients for side in pair.sides]
    if gradient_gap(context):  # Then only the settings can tell.
        known = all(each.clip or not each.changed for each in both) and any(each.changed for each in both)
        if not known or gradients.treatment(both[0]) == gradients.treatment(both[1]):
            return None
    elif not update.stages["applied"].faulty:
        return None
    stages: dict[Stage, str] = {"raw": "norm before", "applied": "norm at the step"}
    rows: list[Row] = [["clipping", *map(gradients.treatment, both)]]
    rows += [[name, s.norm(0), s.norm(1)] for stage, name in stages.items() if (s := update.stages.get(stage))]
    evidence = gradients.other_clipping(pair, [])
    for who, habits in zip(context.sides, update.habits, strict=True):
        if habits.clips_by_shard:
            return ClipsByShard(side=who, rows=rows, where=evidence.where)
    evidence.rows = rows
    return evidence


def step(context: Context) -> Evidence | None:
    if not ((update := judged(context)) and (scores := update.stages.get("step")) and scores.faulty):
        return None
    sides, worst = [run.active[0] for run in context.runs], scores.faulty[0]
    fresh = [side.who for side in sides if side.optimizer.steps == 1]
    return OtherStep(
        setting="class" if sides[0].optimizer.kind != sides[1].optimizer.kind else None,
        rebuilt=fresh[0] if len(fresh) == 1 else None,
        side=sides[1].who,
        subject=_name(context, worst),
        rows=_rows(context, scores, "step"),
        distance=scores.tensors[worst].gap / (max(scores.tensors[worst].norms) or 1),
        where=[line for side in sides for line in side.at("builds its optimizer", side.optimizer.where)],
    )


def buffers(context: Context) -> Evidence | None:
    update, floor = judged(context), context.floor
    if not (update and floor and floor.compared[-1:] == [context.update]):
        return None
    if not ((scores := update.stages.get("buffers")) and scores.faulty):
        return None
    worst = scores.faulty[0]
    return OtherBuffers(
        subject=_name(context, worst), rows=_rows(context, scores, "norm"), distance=scores.tensors[worst].distance
    )
