"""The loss that is given to backward."""

import math
from itertools import product
from statistics import fmean

from parity.compare.comparators import Observed, Scores
from parity.compare.evidence import Evidence, Focus, Row, explained_by, found
from parity.compare.pairs import GlobalUpdate, MicroPair, Pair
from parity.compare.runs import Run
from parity.compare.sketches import relative
from parity.compare.stages.forward import OUTPUT_LIMIT

_FAINT = 1e-5
"""Outputs whose float32 sketches agree may still move the loss by this share."""


def _other_scale(scales: list[float]) -> Evidence:
    return found(
        "precision", "setting", what="A gradient scaler's scale", rows=[["loss scale", *scales]], subject="loss scale"
    )


def restored_scale(pair: Pair) -> Evidence | None:
    scales = [micro.loss.scale or 1.0 for side in pair.sides for micro in side.update.micro[:1]]
    return _other_scale(scales).but(side=pair.b.who) if pair.resumes and len(set(scales)) > 1 else None


def _sizes(seen: Evidence) -> tuple[float, float, bool]:
    """The smaller loss, the larger, and whether the first run's is the smaller."""
    mine, theirs = map(abs, seen.rows[0][1:])
    return min(mine, theirs), max(mine, theirs), mine < theirs


def _short_window(micro: MicroPair, seen: Evidence) -> Evidence | None:
    pair, (small, large, first) = micro.pair, _sizes(seen)
    short, full = len(pair.a.update.micro), len(next(micro.context.runs[0].updates_of(pair.a.number)).micro)
    if short >= full or not math.isclose(small * full, large * short, rel_tol=1e-5):
        return None
    side, other = pair.ordered(first)
    return found("accumulation", "short-window", short=short, full=full, other=other.who, side=side.who, rows=seen.rows)


def _whole_ratio(micro: MicroPair, seen: Evidence) -> Evidence | None:
    small, large, first = _sizes(seen)
    ratio = large / small if small and math.isfinite(large) else 0
    if not (1.5 < ratio < 1e9 and math.isclose(ratio, round(ratio), rel_tol=1e-5)):
        return None
    by_the_window = micro.a.loss.function == micro.b.loss.function and round(ratio) == len(micro.pair.a.update.micro)
    seen = seen.but(pattern="whole-ratio", ratio=round(ratio), by_the_window=by_the_window)
    return seen.but(side=micro.pair.ordered(first)[0].who, distance=None, alternatives=[])


def _other_targets(micro: MicroPair, seen: Evidence) -> Evidence | None:
    mine, theirs = micro.a.loss, micro.b.loss
    if mine.function != theirs.function or not (mine.target and theirs.target) or mine.target == theirs.target:
        return None
    return seen.but(cause="data-content", pattern="targets", distance=None, alternatives=["loss"])


def _too_faint_to_place(micro: MicroPair, seen: Evidence) -> Evidence | None:
    faint = micro.context.widened_baseline and seen.alternatives and (seen.distance or 0) < _FAINT
    return seen.but(pattern="faint") if faint else None


def given_the_same_outputs(micro: MicroPair) -> bool:
    """Whether replay put the first run's outputs in place of the second's, so that the loss can be judged alone."""
    same_window = len(micro.pair.a.update.micro) == len(micro.pair.b.update.micro)
    return micro.b.outputs_restored and same_window and "precision" not in micro.context.causes


def scale(micro: MicroPair) -> Evidence | None:
    mine, theirs = micro.a.loss.scale, micro.b.loss.scale
    differs = micro.loss_differs and mine != theirs and not micro.context.format_1
    return _other_scale([mine or 1.0, theirs or 1.0]) if differs else None


@explained_by(_short_window, _whole_ratio, _other_targets, _too_faint_to_place)
def loss(micro: MicroPair) -> Evidence | None:
    mine, theirs = micro.a.loss, micro.b.loss
    if not micro.loss_differs or scale(micro):
        return None
    # Format 1 has the scaled value.
    x, y = (each.value * (each.scale or 1) if mine.scale != theirs.scale else each.value for each in (mine, theirs))
    if micro.context.close([x], [y]):
        return None
    rows: list[Row] = [["loss given to backward", x, y]]
    if mine.function != theirs.function:
        rows.append(["loss function", mine.function, theirs.function])
    unsure = [] if micro.outputs == "same" or micro.b.outputs_restored else ["forward"]
    seen = found("loss", "value", micro=micro.number, rows=rows, distance=relative([x], [y]))
    return seen.but(alternatives=unsure, focus=Focus.LOSS)


def _scaled_gradients(whole: GlobalUpdate, factor: float, same_loss: bool) -> Evidence:
    counts = [{"ranks": len(run.active), "micro-batches": len(run.active[0].update.micro)} for run in whole.runs]
    for count, observed in zip(counts, whole.observed, strict=True):
        count["ranks"] = len(observed.last_stage) or count["ranks"]
    side = 0 if math.prod(counts[0].values()) > math.prod(counts[1].values()) else 1
    ratio = max(factor, 1 / factor)
    like = [name for name, count in counts[side].items() if count > 1 and math.isclose(ratio, count, rel_tol=0.02)]
    return found(
        "loss",
        "scaled-gradients",
        ratio=ratio,
        larger=(factor if side else 1 / factor) > 1,
        like=like,
        by_the_window=like == ["micro-batches"],
        side=whole.context.sides[side],
        alternatives=["gradient-sync"] if same_loss or "ranks" in like else [],
    )


def _by_the_layout(whole: GlobalUpdate, scores: Scores, row: Row) -> Evidence | None:
    """A loss that depends on how the examples fall to ranks and micro-batches."""
    sides, sizes = whole.context.sides, whole.examples_at_once()
    if means := whole.scored.mean_of_means:
        counts = ["counts", *(" + ".join(map(str, each.counts[:8])) for each in whole.observed)]
        seen = found("loss", "mean-of-means", counts=whole.observed[means[1]].counts, side=sides[means[1]])
        return seen.but(**whole.measure(scores, counts, row))
    for mine, theirs in zip(*(each.choices for each in whole.observed), strict=False):
        if mine != theirs and mine * sizes[1] == theirs * sizes[0]:
            seen = found("loss", "in-batch-negatives", choices=(mine, theirs), side=sides[theirs < mine])
            return seen.but(**whole.measure(scores, row))
    return None


def _update_losses(run: Run, observed: Observed) -> list[float]:
    """Only a pipeline's last stage has a loss, and its schedule may divide the gradients in place of that."""
    losses = [[micro.loss.value for micro in rank.update.micro] for rank in run.active]
    if not observed.last_stage:
        return [sum(map(sum, losses)) / len(losses)]
    total = fmean(sum(losses[place]) for place in observed.last_stage)
    return [total, total / len(losses[observed.last_stage[0]])]


def whole_loss(whole: GlobalUpdate) -> Evidence | None:
    """The gradients decide, and the loss tells whether their gap arose here."""
    if not (scores := whole.proven_gap()):
        return None
    scored, (a, b) = whole.scored, whole.observed
    readings = product(*map(_update_losses, whole.runs, whole.observed))
    losses = min(readings, key=lambda both: relative(both[:1], both[1:]))
    rows: list[Row] = [["loss of the whole update", *losses]]
    same_loss = relative(losses[:1], losses[1:]) < scored.rounding.losses
    if scores.factor:
        return _scaled_gradients(whole, scores.factor, same_loss).but(**whole.measure(scores, *rows))
    if seen := _by_the_layout(whole, scores, rows[0]):
        return seen
    turned = scored.output_gradient is not None and scored.output_gradient.value > OUTPUT_LIMIT
    if (same_loss and not turned) or "forward" in whole.context.causes:
        return None
    if a.counts and b.counts and sum(a.counts) != sum(b.counts):
        rows.append(["outputs that reach the loss", sum(a.counts), sum(b.counts)])
    unsure = ["forward"] if scored.outputs is None or scored.after_layers or scored.rounding.low else []
    if any(micro.swapped and micro.swapped.changed for micro in whole.runs[1].micro_batches()):
        unsure.append("data-content")
    seen = found("loss", "global-batch", same_loss=same_loss, alternatives=unsure, **whole.measure(scores, *rows))
    return seen.but(focus=Focus.BACKWARD if same_loss else None)
