"""The gradients: as backward leaves them, across ranks, and after clipping."""

import math
from itertools import islice, takewhile

from parity.compare.closeness import LAST_BITS, apart
from parity.compare.evidence import Evidence, Focus, Row, Who
from parity.compare.pairing.gaps import Gap, gap_rows
from parity.compare.pairing.pair import Pair
from parity.compare.runs import Rank, Run
from parity.compare.stages.trainable import trainable
from parity.console import plural, some
from parity.trace.schema import Event, Gradients, Values


class NotAveraged(Evidence):
    cause = "gradient-sync"

    def sentence(self, a: Who, b: Who) -> str:
        return f"The ranks of {self.side} step on different gradients: they are not averaged."


class OtherClipping(Evidence):
    cause = "clipping"
    same_limit: bool = False

    def sentence(self, a: Who, b: Who) -> str:
        return (
            "The backward passes give the same gradients, but they are clipped or scaled differently before the step."
        )


class ClipsScaled(Evidence):
    cause = "clipping"
    scale: float

    def sentence(self, a: Who, b: Who) -> str:
        return f"{self.side} clips its gradients while they still carry the loss scale of {self.scale:,g}."


class ClipsEarly(Evidence):
    cause = "clipping"

    def sentence(self, a: Who, b: Who) -> str:
        return f"{self.side} clips before the update's last backward pass, and the other run does not."


class ClipsLate(Evidence):
    cause = "clipping"

    def sentence(self, a: Who, b: Who) -> str:
        return f"{self.side} clips only between a step and the next backward pass, which changes nothing."


class Starved(Evidence):
    cause = "gradient"

    def sentence(self, a: Who, b: Who) -> str:
        return (
            f"{self.subject} gets no gradient in {self.side}, which uses reentrant checkpointing on inputs "
            "that need none. Nothing inside it is then trained."
        )


class OtherGradients(Evidence):
    cause = "gradient"
    count: int
    missing_in: Who | None

    def sentence(self, a: Who, b: Who) -> str:
        if self.missing_in:
            return f"{self.subject} gets no gradient in {self.missing_in}."
        which = f"those of {plural(self.count, 'tensor')}, most of all {self.subject}," if self.subject else "they"
        return f"The losses agree, but the gradients do not: {which} differ {apart(self.distance)}."


class Swapped(Evidence):
    cause = "gradient"
    names: list[str]

    def sentence(self, a: Who, b: Who) -> str:
        return f"{some(self.names)} start alike, and get each other's gradients: they have swapped places."


def gradient_gaps(pair: Pair) -> list[Gap]:
    if pair.a.update.skipped and pair.b.update.skipped:
        return []  # Both overflowed, and neither used its gradients.
    return pair.gaps(pair.a.update.gradients, pair.b.update.gradients, one_sided=True)


def _raw(rank: Rank) -> Values | None:
    """The gradients as the last backward pass left them. Only replay records those."""
    return rank.update.micro[-1].raw if rank.update.micro else None


def raw_gaps(pair: Pair) -> list[Gap]:
    mine, theirs = _raw(pair.a), _raw(pair.b)
    return pair.gaps(mine, theirs, one_sided=True) if mine and theirs else []


def averaging(pair: Pair) -> Evidence | None:
    synced = [run.synced for run in pair.context.runs]
    if None in synced or synced[0] == synced[1]:
        return None
    rows: list[Row] = [
        ["ranks agree", *("yes" if flag else "no" for flag in synced)],
        ["gradient norm", *(side.update.gradients.sketch[0] for side in pair.sides)],
    ]
    return NotAveraged(side=pair.b.who if synced[0] else pair.a.who, rows=rows)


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


def other_clipping(pair: Pair, alternatives: list[str]) -> Evidence:
    both = mine, theirs = pair.a.update.gradients, pair.b.update.gradients
    rows: list[Row] = [["clipping", *map(treatment, both)]]
    if any(map(_norm_before, both)):
        rows.append(["norm before", *(_norm_before(each) or each.sketch[0] for each in both)])
    rows.append(["norm at the step", mine.sketch[0], theirs.sketch[0]])
    clips = [(side, side.update.gradients.clip) for side in pair.sides]
    where = [line for side, clip in clips if clip for line in side.at("clips", clip.where)]
    norms = list(map(_norm_before, both))
    for side, norm, other in zip(pair.sides, norms, reversed(norms), strict=True):
        scale = side.update.micro[-1].loss.scale if side.update.micro else None
        if norm and other and scale and scale > 1 and math.isclose(norm, other * scale, rel_tol=1e-3):
            return ClipsScaled(scale, side=side.who, rows=rows, where=where)
    side = pair.a if theirs.clip and not mine.clip else pair.b
    if bool(mine.clip) != bool(theirs.clip) and (late := _clips_late(side, pair.context.runs[side is pair.b])):
        return ClipsLate(side=side.who, rows=rows, where=where + side.at("clips", late.where))
    same_limit = bool(mine.clip) and treatment(mine) == treatment(theirs)
    focus = Focus.GRADIENTS if any(each.changed and not each.clip for each in both) else None
    return OtherClipping(same_limit, side=side.who, rows=rows, where=where, alternatives=alternatives, focus=focus)


def _clips_late(side: Rank, run: Run) -> Event | None:
    following = next(islice(run.updates_of(side.number), side.updates, None), None)
    events = (following.detail.events or side.optimizer.events) if following else []
    return next((each for each in takewhile(lambda each: each.name != "backward", events) if each.name == "clip"), None)


def _clips_early(pair: Pair) -> Evidence | None:
    early = [side for side in pair.sides if side.update.detail.clipped_early is not None]
    if len(early) != 1 or not (pair.context.both_current and all(side.update.gradients.detail for side in pair.sides)):
        return None
    row = ["norm at the step", *(side.update.gradients.sketch[0] for side in pair.sides)]
    return ClipsEarly(side=early[0].who, rows=[row], where=early[0].at("clips", early[0].update.detail.clipped_early))


def _other_gradients(gaps: list[Gap], pair: Pair) -> Evidence:
    worst = gaps[0]
    missing_in = next((side.who for side, norm in zip(pair.sides, worst.norms, strict=True) if norm is None), None)
    rows = gap_rows(gaps, "gradient norm")
    for side, other, norm in zip(pair.sides, reversed(pair.sides), worst.norms, strict=True):
        mine, theirs = side.update.detail, other.update.detail
        if norm is None and mine.starved is not None and theirs.starved is None:
            return Starved(side=side.who, subject=worst.name, rows=rows, where=side.at("checkpoints", mine.starved))
    return _clips_early(pair) or OtherGradients(
        len(gaps), missing_in, subject=worst.name or None, rows=rows, distance=worst.distance, focus=Focus.BACKWARD
    )


def _at_the_step(pair: Pair) -> Evidence | None:
    """With only the final gradients at hand, tells backward's differences from clipping's."""
    mine, theirs = pair.a.update.gradients, pair.b.update.gradients
    treated_otherwise = treatment(mine) != treatment(theirs)
    if not (gaps := gradient_gaps(pair)):
        if treated_otherwise and (mine.clip or theirs.clip):
            how = f"{treatment(mine)} against {treatment(theirs)}"
            pair.context.note("clipping", f"Clipping differs ({how}), which changed no gradient.")
        return None
    before = _before_clipping(mine), _before_clipping(theirs)
    if before[0] and before[0] == before[1]:
        return other_clipping(pair, [])
    scaled = all(micro.loss.scale for side in pair.sides for micro in side.update.micro[-1:])
    if scaled and not treated_otherwise and gaps[0].distance < LAST_BITS:  # Taking a scale out changes no last bit.
        return _other_gradients(gaps, pair)
    # The probe only samples each tensor, so this is likely rather than sure.
    same_at_first = mine.probe == theirs.probe and (mine.changed or theirs.changed)
    if same_at_first and (treated_otherwise or None in before or _norm_before(mine) != _norm_before(theirs)):
        return other_clipping(pair, ["gradient"] if mine.changed and theirs.changed else [])
    if pair.context.inexact and treated_otherwise:
        return other_clipping(pair, [])
    return _other_gradients(gaps, pair)


def backward(pair: Pair) -> Evidence | None:
    """Under replay, gradients are judged as backward left them, unless the ranks average them only afterwards."""
    alignment = pair.context.alignment
    if pair.same_gradients and (gaps := gradient_gaps(pair)):
        return Swapped([gap.name for gap in gaps], subject=gaps[0].name, rows=gap_rows(gaps, "gradient norm"))
    if alignment is None:
        return _at_the_step(pair)
    if trainable(pair):
        return None
    if not pair.context.runs[1].same_backward or not all(script.raw_gradients for script in alignment.scripts.values()):
        return _at_the_step(pair)
    return _other_gradients(gaps, pair) if (gaps := raw_gaps(pair)) else None


def clipping(pair: Pair) -> Evidence | None:
    """Under replay both sides clip the same gradients, so what then differs is the clipping."""
    mine, theirs = pair.a.update.gradients, pair.b.update.gradients
    restored = any(micro.raw_restored for micro in pair.b.update.micro[-1:])
    if restored and (mine.changed or theirs.changed) and pair.gaps(mine, theirs):
        return other_clipping(pair, [])
    return None
