"""Under replay: what the second script made of the first one's examples, before it was given the first one's batch."""

from parity.compare.alignment import Alignment
from parity.compare.evidence import Evidence, Who
from parity.compare.pairing.micro import MicroPair
from parity.compare.stages import data
from parity.trace.schema import Batch, Swapped


class PreparedOtherwise(Evidence):
    cause = "data-content"

    def sentence(self, a: Who, b: Who) -> str:
        return f"From the same examples, {b} makes another batch: the field {self.subject} differs."


class DrawnOtherwise(Evidence):
    cause = "data-content"

    def sentence(self, a: Who, b: Who) -> str:
        return (
            f"The batches that {b} makes differ from those of {a} by more than another draw would: in {self.subject}."
        )


def swapped_unlike(swapped: Swapped | None) -> Evidence | None:
    return (
        DrawnOtherwise(subject=swapped.prepared[0], rows=[swapped.prepared]) if swapped and swapped.prepared else None
    )


def first_unlike(batches: list[Batch]) -> tuple[str, tuple[str, str, str]] | None:
    """The first field that the script would not have made so, and its row."""
    row = next((batch.detail.prepared for batch in batches if batch.detail and batch.detail.prepared), None)
    return (row[0].removeprefix("field "), row) if row else None


def labels_not_swapped(side: Who) -> str:
    return (
        f"{side} takes its batches from no DataLoader, and its labels reach neither the model nor one of torch's "
        "loss functions, so they cannot be swapped"
    )


def note_swap(swapped: Swapped, alignment: Alignment, update: int) -> None:
    if swapped.unmatched:
        alignment.obstruct(f"the batches cannot be matched: {swapped.unmatched}")
    if swapped.changed:
        alignment.neutralise("data-order", update, "other examples or noise, swapped where they enter the model")
        alignment.leave("how the models' inputs are drawn and prepared, which is compared only statistically")


def note_batches(batches: list[Batch], alignment: Alignment, update: int) -> None:
    for detail in filter(None, (batch.detail for batch in batches)):
        if detail.unmatched:
            alignment.obstruct(f"the batches cannot be matched: {detail.unmatched}")
        if detail.augmented:
            alignment.neutralise("augmentation", update, "another draw of a random augmentation")
            alignment.leave("small differences in the random augmentation, which is compared only statistically")
        if detail.replayed == "copied":
            alignment.leave("how examples are prepared, beyond whole epochs: the data set cannot be asked by index")
        if detail.off_tape:
            alignment.obstruct("the tape filled up inside an update: raise --replay-size")


def substitution(micro: MicroPair) -> None:
    """Takes note of what the recorder met when it swapped this micro-batch in."""
    alignment, update = micro.context.alignment, micro.context.update
    if alignment is None:
        return
    note_batches(micro.b.batches, alignment, update)
    if swapped := micro.b.swapped:
        note_swap(swapped, alignment, update)
        if swapped.changed and not swapped.labels and micro.loss_differs:
            alignment.obstruct(labels_not_swapped(micro.pair.b.who))
    if not (micro.a.batches and micro.b.batches) and (found := data.batch(micro)) and found.cause == "data-order":
        side, alignment.wants_swapping = micro.pair.a if micro.b.batches else micro.pair.b, not swapped
        alignment.obstruct(
            f"the batches cannot be matched: they differ at update {update}, and {side.who} takes its own "
            "from no DataLoader"
        )


def preparation(micro: MicroPair) -> Evidence | None:
    alignment = micro.context.alignment
    if alignment and not alignment.by_content and (unlike := first_unlike(micro.b.batches)):
        return PreparedOtherwise(subject=unlike[0], rows=[unlike[1]])
    return swapped_unlike(micro.b.swapped)
