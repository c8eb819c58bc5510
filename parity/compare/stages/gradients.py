"""The gradients: as backward leaves them, across ranks, and after clipping."""

import math
from itertools import islice, takewhile

from parity.compare.comparators import Moment
from parity.compare.evidence import Evidence, Focus, Row, explained_by, found
from parity.compare.pairs import GlobalUpdate, Pair, worst
from parity.compare.sketches import LAST_BITS, Gap
from parity.compare.stages.weights import trainable
from parity.trace.schema import Gradients


def gradient_gaps(pair: Pair) -> list[Gap]:
    if pair.a.update.skipped and pair.b.update.skipped:
        return []  # Both overflowed, and neither used its gradients.
    return pair.gaps(pair.a.update.gradients, pair.b.update.gradients, one_sided=True)


def raw_gaps(pair: Pair) -> list[Gap]:
    """As the last backward pass left the gradients. Only replay records those."""
    mine, theirs = (side.update.micro[-1].raw if side.update.micro else None for side in pair.sides)
    return pair.gaps(mine, theirs, one_sided=True) if mine and theirs else []


def averaging(pair: Pair) -> Evidence | None:
    synced = [run.synced for run in pair.context.runs]
    if None in synced or synced[0] == synced[1]:
        return None
    rows: list[Row] = [
        ["ranks agree", *("yes" if flag else "no" for flag in synced)],
        ["gradient norm", *(side.update.gradients.sketch[0] for side in pair.sides)],
    ]
    side = pair.b if synced[0] else pair.a
    return found("gradient-sync", "not-averaged", ddp="DDP" in side.start.setup, side=side.who, rows=rows)


def whole_averaging(whole: GlobalUpdate) -> Evidence | None:
    apart = [each.unsynchronised for each in whole.observed]
    if all(apart):
        whole.context.outcome.obstruct(
            "the ranks of both runs step on gradients of their own, so neither has a whole one"
        )
    if all(apart) or not any(apart):
        return None
    run = whole.runs[bool(apart[1])]
    names = list(map(run.name, apart[0] or apart[1]))
    row = ["tensors whose gradient differs between ranks", *map(len, apart)]
    pattern = "not-averaged" if len(names) == len(run.active[0].optimizer.group_of) else "some-tensors"
    seen = found(
        "gradient-sync", pattern, names=names, sharded=run.layout.sharded, ddp="DDP" in run.setup, own=run.active[0].own
    )
    return seen.but(side=run.who, subject=names[0], rows=[row])


def treatment(gradients: Gradients) -> str:
    if gradients.clip:
        return f"to {gradients.clip.kind} {gradients.clip.limit!r}"
    return "changed by hand" if gradients.changed else "none"


def _before_clipping(gradients: Gradients) -> str | None:
    """The digest of the gradients as backward left them, where it is known."""
    if gradients.clip:
        return gradients.clip.before
    return None if gradients.changed else gradients.digest


def _norm_before(gradients: Gradients) -> float | None:
    return gradients.clip.norm if gradients.clip else None


def _only_clipping_parts_the_norms(*both: Gradients) -> bool:
    """Digests cannot show that where backward has noise, as on a GPU."""
    before = (_norm_before(each) or each.sketch[0] for each in both)
    after = (each.sketch[0] for each in both)
    return math.isclose(*before, rel_tol=LAST_BITS) and not math.isclose(*after, rel_tol=LAST_BITS)


def _other_clipping(pair: Pair) -> Evidence:
    both = mine, theirs = pair.a.update.gradients, pair.b.update.gradients
    rows: list[Row] = [["clipping", *map(treatment, both)]]
    norms = [each.sketch[0] if (norm := _norm_before(each)) is None else norm for each in both]
    if any(map(_norm_before, both)):
        known = (None if each.changed and not each.clip else norm for each, norm in zip(both, norms, strict=True))
        rows.append(["norm before", *known])
    idle = (each.clip for each in both if _norm_before(each) == 0 < each.sketch[0])
    clips = [(side, side.update.gradients.clip) for side in pair.sides]
    return found(
        "clipping",
        "values",
        same_limit=bool(mine.clip) and treatment(mine) == treatment(theirs),
        other_norms=not math.isclose(*norms, rel_tol=LAST_BITS),
        by_hand=any(each.changed and not each.clip for each in both),
        given_nothing=next(idle, None),
        side=pair.a.who if theirs.clip and not mine.clip else pair.b.who,
        rows=[*rows, ["norm at the step", mine.sketch[0], theirs.sketch[0]]],
        where=[line for side, clip in clips if clip for line in side.at("clips", clip.where)],
        focus=Focus.GRADIENTS if any(each.changed and not each.clip for each in both) else None,
    )


def _clips_scaled(pair: Pair, seen: Evidence) -> Evidence | None:
    norms = [_norm_before(side.update.gradients) for side in pair.sides]
    for side, norm, other in zip(pair.sides, norms, reversed(norms), strict=True) if seen.cause == "clipping" else ():
        scale = side.update.micro[-1].loss.scale if side.update.micro else None
        if norm and other and scale and scale > 1 and math.isclose(norm, other * scale, rel_tol=1e-3):
            return seen.but(pattern="scaled", scale=scale, side=side.who, alternatives=[], focus=None)
    return None


def _clips_late(pair: Pair, seen: Evidence) -> Evidence | None:
    idle = [side for side in pair.sides if not side.update.gradients.clip]
    if seen.cause != "clipping" or len(idle) != 1:
        return None
    side = idle[0]
    following = next(islice(pair.context.runs[side is pair.b].updates_of(side.number), side.updates, None), None)
    events = (following.detail.events or side.optimizer.events) if following else []
    for event in takewhile(lambda each: each.name != "backward", events):
        if event.name == "clip":
            return seen.but(
                pattern="late", where=[*seen.where, *side.at("clips", event.where)], alternatives=[], focus=None
            )
    return None


def _reentrant(pair: Pair, seen: Evidence) -> Evidence | None:
    for side, other, norm in zip(pair.sides, pair.sides[::-1], seen.rows[0][1:], strict=True):
        line = side.update.detail.starved
        if norm is None and line is not None and other.update.detail.starved is None:
            where = side.at("checkpoints", line)
            return found("gradient", "reentrant", side=side.who, subject=seen.subject, rows=seen.rows, where=where)
    return None


def _clips_early(pair: Pair, seen: Evidence) -> Evidence | None:
    early = [side for side in pair.sides if side.update.detail.clipped_early is not None]
    known = not pair.context.format_1 and all(side.update.gradients.detail for side in pair.sides)
    if (seen.cause, seen.pattern) != ("gradient", "values") or len(early) != 1 or not known:
        return None
    row = ["norm at the step", *(side.update.gradients.sketch[0] for side in pair.sides)]
    where = early[0].at("clips", early[0].update.detail.clipped_early)
    return found("clipping", "early", side=early[0].who, rows=[row], where=where)


def _other_gradients(gaps: list[Gap], pair: Pair) -> Evidence:
    missing_in = next((side.who for side, norm in zip(pair.sides, gaps[0].norms, strict=True) if norm is None), None)
    seen = found("gradient", "values", count=len(gaps), missing_in=missing_in, focus=Focus.BACKWARD)
    return seen.but(**worst(gaps, "gradient norm"))


def _at_the_step(pair: Pair) -> Evidence | None:
    """With only the final gradients at hand, tells backward's differences from clipping's."""
    mine, theirs = pair.a.update.gradients, pair.b.update.gradients
    treated_otherwise = treatment(mine) != treatment(theirs)
    if not (gaps := gradient_gaps(pair)):
        return None
    before = _before_clipping(mine), _before_clipping(theirs)
    if before[0] and before[0] == before[1]:
        return _other_clipping(pair)
    scaled = all(micro.loss.scale for side in pair.sides for micro in side.update.micro[-1:])
    if scaled and not treated_otherwise and gaps[0].distance < LAST_BITS:  # Taking a scale out changes no last bit.
        return _other_gradients(gaps, pair)
    # The probe only samples each tensor, so this is likely rather than sure.
    same_at_first = mine.probe == theirs.probe and (mine.changed or theirs.changed)
    if same_at_first and (treated_otherwise or None in before or _norm_before(mine) != _norm_before(theirs)):
        return _other_clipping(pair).but(alternatives=["gradient"] if mine.changed and theirs.changed else [])
    if treated_otherwise and (pair.context.inexact or _only_clipping_parts_the_norms(mine, theirs)):
        return _other_clipping(pair)
    return _other_gradients(gaps, pair)


@explained_by(_clips_scaled, _clips_late, _reentrant, _clips_early)
def backward(pair: Pair) -> Evidence | None:
    """Under replay, gradients are judged as backward left them, unless the ranks average them only afterwards."""
    plan = pair.context.plan
    if pair.same_gradients and (gaps := gradient_gaps(pair)):
        seen = found("gradient", "swapped", names=[gap.name for gap in gaps], **worst(gaps, "gradient norm"))
        return seen.but(distance=None)
    if plan and trainable(pair):
        return None
    if not (plan and pair.context.runs[1].same_backward and all(each.raw_gradients for each in plan.ranks.values())):
        return _at_the_step(pair)
    return _other_gradients(gaps, pair) if (gaps := raw_gaps(pair)) else None


def whole_backward(whole: GlobalUpdate) -> Evidence | None:
    if not (scores := whole.proven_gap()):
        return None
    unsure = ["forward", "loss"] if whole.scored.rounding.low or whole.scored.outputs is None else []
    return found("gradient", "global-batch", alternatives=unsure, focus=Focus.BACKWARD, **whole.measure(scores))


@explained_by(_clips_scaled, _clips_late)
def clipping(pair: Pair) -> Evidence | None:
    """Under replay both sides clip the same gradients, so what then differs is the clipping."""
    mine, theirs = pair.a.update.gradients, pair.b.update.gradients
    restored = any(micro.raw_restored for micro in pair.b.update.micro[-1:])
    return _other_clipping(pair) if restored and (mine.changed or theirs.changed) and pair.gaps(mine, theirs) else None


def _clips_by_shard(whole: GlobalUpdate, seen: Evidence) -> Evidence | None:
    sides = (who for who, each in zip(whole.context.sides, whole.observed, strict=True) if each.clips_by_shard)
    return next((found("clipping", "by-shard", side=who, rows=seen.rows, where=seen.where) for who in sides), None)


@explained_by(_clips_by_shard, _clips_scaled, _clips_late)
def whole_clipping(whole: GlobalUpdate) -> Evidence | None:
    if not whole.judged:
        return None
    both, moments = [side.update.gradients for side in whole.sides], whole.scored.moments
    if whole.gradient_gap():  # Then only the settings can tell.
        known = all(each.clip or not each.changed for each in both) and any(each.changed for each in both)
        if not known or treatment(both[0]) == treatment(both[1]):
            return None
    elif not moments["applied"].faulty:
        return None
    names: dict[Moment, str] = {"raw": "norm before", "applied": "norm at the step"}
    norms = [[name, each.norm(0), each.norm(1)] for moment, name in names.items() if (each := moments.get(moment))]
    return _other_clipping(whole).but(rows=[["clipping", *map(treatment, both)], *norms])
