"""With --equivalent: whether an update was dealt so that it can be judged, and what shows without any score."""

from collections.abc import Iterator

from parity.compare.context import Context
from parity.compare.evidence import Evidence, Who
from parity.compare.floor import Judged, Scores
from parity.compare.runs import Run
from parity.compare.stages import preparation
from parity.compare.stages.modes import InEvalMode
from parity.console import some
from parity.trace.schema import Micro

_BLUNT = {False: 0.25, True: 1.0}
"""In full precision and in half: an update that would pass a fault of this share of its gradient is not judged."""


class OtherDropout(Evidence):
    cause = "dropout"

    def sentence(self, a: Who, b: Who) -> str:
        _, mine, theirs = self.rows[0]
        return f"The dropout of {a} is {mine}, and that of {b} is {theirs}."


class Unsynchronised(Evidence):
    cause = "gradient-sync"
    names: list[str]
    of: int
    sharded: bool

    def sentence(self, a: Who, b: Who) -> str:
        if len(self.names) == self.of:
            return f"The ranks of {self.side} step on different gradients: they are not averaged."
        return f"No rank of {self.side} synchronises the gradients of {some(self.names)}: each steps on its own."


def micros(run: Run) -> Iterator[Micro]:
    return (micro for rank in run.active for micro in rank.update.micro)


def judged(context: Context) -> Judged | None:
    return context.floor.updates.get(context.update) if context.floor else None


def _gradient_gap(context: Context, update: Judged) -> Scores | None:
    """The gradients before clipping, if they differ. A difference that the script undoes by hand is none."""
    raw, applied = update.stages.get("raw"), update.stages["applied"]
    scaled = any(
        m.loss.scale and not rank.update.gradients.clip
        for run in context.runs
        for rank in run.active
        for m in rank.update.micro
    )
    if raw and not raw.faulty:
        return None
    if raw and not scaled and all(habits.raw_is_final for habits in update.habits):
        return raw
    return applied if applied.faulty else None


def gradient_gap(context: Context) -> Scores | None:
    update = judged(context)
    assert context.floor
    return _gradient_gap(context, update) if update and context.floor.compared[-1:] == [context.update] else None


def _doubt(context: Context) -> str | None:
    """Why a gap in this update's gradients would prove nothing."""
    assert context.floor
    for swapped in (micro.swapped for micro in micros(context.runs[1])):
        if swapped and swapped.changed and not swapped.labels:
            return preparation.labels_not_swapped(context.sides[1])
    return context.floor.unsure.get(context.update)


def _note_bits(context: Context) -> None:
    stages = [
        [
            (u.gradients.digest, u.weights.digest, u.buffers and u.buffers.digest)
            for u in (rank.update for rank in run.active)
        ]
        for run in context.runs
    ]
    context.inexact = context.inexact or set(stages[0]) != set(stages[1])


def _open_to_judgement(context: Context, update: Judged) -> bool:
    alignment, floor = context.alignment, context.floor
    assert alignment and floor
    if "applied" not in update.stages or alignment.obstacle:
        return False
    applied, doubt = update.stages["applied"], _doubt(context)
    gap = _gradient_gap(context, update)
    if doubt and (gap or applied.sharpness > _BLUNT[floor.coarse] / 10):
        alignment.obstruct(doubt)
        return False
    return bool(gap or applied.faulty) or applied.sharpness < _BLUNT[floor.coarse]


def dealing(context: Context) -> Evidence | None:
    alignment, update = context.alignment, judged(context)
    if not (alignment and context.floor and update):
        return None
    _note_bits(context)
    dealt = list(micros(context.runs[1]))
    batches = [batch for micro in dealt for batch in micro.batches]
    preparation.note_batches(batches, alignment, context.update)
    for swapped in filter(None, (micro.swapped for micro in dealt)):
        preparation.note_swap(swapped, alignment, context.update)
    for rank in context.runs[1].active:
        deals = alignment.scripts[rank.number].resharded
        own = [batch for micro in rank.update.micro for batch in micro.batches]
        if "applied" in update.stages and deals and any(not (each.detail and each.detail.replayed) for each in own):
            alignment.obstruct(f"{rank.who} does not fetch its batches as it did when it ran by itself")
    for who, habits in zip(context.sides, update.habits, strict=True):
        if habits.uncompiled:
            alignment.leave(f"the compiling of {habits.uncompiled} in {who}, beyond the models that it calls")
    if _open_to_judgement(context, update):
        context.floor.compared.append(context.update)
    for batch in batches:
        # The script's own preparation counts only if it reaches the gradients. What the tape replaced cannot.
        replaced = batch.detail and (batch.detail.augmented or batch.detail.replayed == "copied")
        if (unlike := preparation.first_unlike([batch])) and (replaced or gradient_gap(context)):
            return preparation.PreparedOtherwise(subject=unlike[0], rows=[unlike[1]])
    return next(filter(None, (preparation.swapped_unlike(micro.swapped) for micro in dealt)), None)


def _rates(dropout: dict[str, int], counted: bool) -> str:
    rates = (
        f"{rate} in {count} {'place' if count == 1 else 'places'}" if counted else rate
        for rate, count in sorted(dropout.items())
    )
    return ", ".join(rates) or "none"


def dropout(context: Context) -> Evidence | None:
    if not (update := judged(context)):
        return None
    a, b = update.habits
    if (a.dropout or b.dropout) and context.alignment:
        context.alignment.neutralise("rng", context.update, "dropout, switched off on both sides")
        context.alignment.leave("where dropout is applied: its rates and their counts were compared")
    counted = a.calls == b.calls and all((*a.dropout.values(), *b.dropout.values()))
    if a.dropout == b.dropout or (a.dropout.keys() == b.dropout.keys() and not counted):
        return None
    row = ["dropout", _rates(a.dropout, counted), _rates(b.dropout, counted)]
    off = [next((micro.modes for micro in micros(run) if micro.modes.dropout_off), None) for run in context.runs]
    if bool(off[0]) != bool(off[1]) and (modes := off[0] or off[1]):
        name = modes.eval if isinstance(modes.eval, str) else None
        return InEvalMode(None, side=context.sides[bool(off[1])], subject=name, rows=[row])
    return OtherDropout(side=context.sides[1], rows=[row])


def replicas(context: Context) -> Evidence | None:
    if not (update := judged(context)) or not (apart := [h.unsynchronised for h in update.habits]) or not any(apart):
        return None
    if all(apart) and context.alignment:
        context.alignment.obstruct("the ranks of both runs step on gradients of their own, so neither has a whole one")
        return None
    rank = context.runs[bool(apart[1])].active[0]
    names = [rank.name(number) for number in apart[0] or apart[1]]
    row = ["tensors whose gradient differs between ranks", *map(len, apart)]
    return Unsynchronised(
        names, len(rank.optimizer.group_of), rank.sharded, side=rank.who, subject=names[0], rows=[row]
    )
