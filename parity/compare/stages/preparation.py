"""On a tape: what the second script made of the first one's examples, before it was given the first one's batch."""

from collections.abc import Iterable

from parity.compare.context import Context
from parity.compare.evidence import Evidence, Who, found
from parity.compare.pairs import GlobalUpdate, MicroPair
from parity.compare.stages import batches
from parity.trace.schema import Batch, Micro, Swapped

_INSENSITIVE = {False: 0.25, True: 1.0}
"""In full precision and in low: an update that would pass a fault of this share of its gradient is not judged."""


def first_unlike(listed: Iterable[Batch]) -> Evidence | None:
    """The first field that the script would not have made so."""
    row = next((batch.detail.prepared for batch in listed if batch.detail and batch.detail.prepared), None)
    return found("data-content", "prepared", subject=row[0].removeprefix("field "), rows=[row]) if row else None


def _swapped_unlike(swapped: Swapped | None) -> Evidence | None:
    row = swapped.prepared if swapped else None
    return found("data-content", "distribution", subject=row[0], rows=[row]) if row else None


def _mismatched(context: Context) -> Evidence | None:
    row = context.failed_check("examples")
    return found("data-content", "mismatched", subject=row[0].removeprefix("field "), rows=[row]) if row else None


def _labels_not_swapped(record: Micro, side: Who) -> str | None:
    if not (record.swapped and record.swapped.changed) or record.swapped.labels:
        return None
    return (
        f"{side} takes its batches from no DataLoader, and its labels reach neither the model nor one of torch's "
        "loss functions, so they cannot be swapped"
    )


def _take_note(records: list[Micro], context: Context) -> None:
    """Of what the recorder met when it swapped these micro-batches in."""
    for detail in (batch.detail for record in records for batch in record.batches if batch.detail):
        if detail.unmatched:
            context.outcome.obstruct(f"the batches cannot be matched: {detail.unmatched}")
        if detail.augmented:
            context.neutralise("augmentation", "another draw of a random augmentation")
        if detail.augmented and not (context.plan and context.plan.augments_alike):
            context.leave_replaced("small differences in the random augmentation, which is compared only statistically")
        if detail.replayed == "copied":
            context.leave_replaced(
                "how examples are prepared, beyond whole epochs: the data set cannot be asked by index"
            )
        if detail.off_tape:
            context.outcome.obstruct(
                "the copy of the first run's batches reached its size limit inside an update: raise --replay-size"
            )
    for swapped in (record.swapped for record in records if record.swapped):
        if swapped.unmatched:
            context.outcome.obstruct(f"the batches cannot be matched: {swapped.unmatched}")
        if swapped.changed:
            context.neutralise("data-order", "other examples or noise, swapped where they enter the model")
            context.leave_replaced(
                "how the models' inputs are drawn and prepared, which is compared only statistically"
            )


def substitution(micro: MicroPair) -> None:
    context, (a, b) = micro.context, micro.records
    _take_note([b], context)
    if micro.loss_differs and (obstacle := _labels_not_swapped(b, micro.pair.b.who)):
        context.outcome.obstruct(obstacle)
    if not (a.batches and b.batches) and (seen := batches.batch(micro)) and seen.cause == "data-order":
        side = micro.pair.a if b.batches else micro.pair.b
        context.outcome.obstruct(
            f"the batches cannot be matched: they differ at update {context.update}, and {side.who} takes its own "
            "from no DataLoader",
            by_inline_batches=not b.swapped,
        )


def preparation(micro: MicroPair) -> Evidence | None:
    assert micro.context.plan
    prepared = first_unlike([] if micro.context.plan.by_content else micro.b.batches)
    return prepared or _swapped_unlike(micro.b.swapped) or _mismatched(micro.context)


def _open_to_judgement(whole: GlobalUpdate) -> bool:
    scored, context = whole.scored, whole.context
    if "applied" not in scored.moments or context.outcome.obstacle:
        return False
    unswapped = (_labels_not_swapped(record, whole.b.who) for record in whole.runs[1].micro_batches())
    applied, doubt, gap = scored.moments["applied"], next(filter(None, unswapped), scored.unsure), whole.gradient_gap()
    if doubt and (gap or applied.sensitivity > _INSENSITIVE[scored.rounding.low] / 10):
        context.outcome.obstruct(doubt)
        return False
    return bool(gap or applied.faulty) or applied.sensitivity < _INSENSITIVE[scored.rounding.low]


def resharding(whole: GlobalUpdate) -> Evidence | None:
    """Settles whether the update was resharded so that the stages after this one can judge it."""
    context, records = whole.context, list(whole.runs[1].micro_batches())
    assert context.plan
    updates = ([rank.update for rank in run.active] for run in whole.runs)
    mine, theirs = (
        {(u.gradients.digest, u.weights.digest, u.buffers and u.buffers.digest) for u in us} for us in updates
    )
    if mine != theirs:
        context.tolerate()
    _take_note(records, context)
    for rank in whole.runs[1].active if "applied" in whole.scored.moments else ():
        given = (each.detail and each.detail.replayed for micro in rank.update.micro for each in micro.batches)
        if context.plan.ranks[rank.number].resharded and not all(given):
            context.outcome.obstruct(f"{rank.who} does not fetch its batches as it did when it ran by itself")
    for who, observed in zip(context.sides, whole.observed, strict=True):
        if observed.uncompiled:
            context.leave_replaced(f"the compiling of {observed.uncompiled} in {who}, beyond the models that it calls")
    if _open_to_judgement(whole):
        context.outcome.covered.scored.append(context.update)
    for batch in (batch for record in records for batch in record.batches):
        # The script's own preparation counts only if it reaches the gradients. What the tape replaced cannot.
        replaced = batch.detail and (batch.detail.augmented or batch.detail.replayed == "copied")
        if (unlike := first_unlike([batch])) and (replaced or (whole.judged and whole.gradient_gap())):
            return unlike
    return next(filter(None, (_swapped_unlike(record.swapped) for record in records)), _mismatched(context))
