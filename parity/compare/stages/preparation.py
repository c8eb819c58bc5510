"""Under replay: what the second script made of the first one's examples, before it was given the first one's batch."""

from parity.compare.evidence import Evidence, Who
from parity.compare.pairing.micro import MicroPair
from parity.compare.stages import data
from parity.trace.schema import Batch


class PreparedOtherwise(Evidence):
    cause = "data-content"

    def sentence(self, a: Who, b: Who) -> str:
        return f"From the same examples, {b} makes another batch: the field {self.subject} differs."


def first_unlike(batches: list[Batch]) -> tuple[str, tuple[str, str, str]] | None:
    """The first field that the script would not have made so, and its row."""
    row = next((batch.detail.prepared for batch in batches if batch.detail and batch.detail.prepared), None)
    return (row[0].removeprefix("field "), row) if row else None


def substitution(micro: MicroPair) -> None:
    """Takes note of what the recorder met when it swapped this micro-batch in."""
    alignment, update = micro.context.alignment, micro.context.update
    if alignment is None:
        return
    for detail in filter(None, (batch.detail for batch in micro.b.batches)):
        if detail.unmatched:
            alignment.obstruct(f"the batches cannot be matched: {detail.unmatched}")
        if detail.augmented:
            alignment.neutralise("augmentation", update, "another draw of a random augmentation")
            alignment.leave("small differences in the random augmentation, which is compared only statistically")
        if detail.replayed == "copied":
            alignment.leave("how examples are prepared, beyond whole epochs: the data set cannot be asked by index")
        if detail.off_tape:
            alignment.obstruct("the tape filled up inside an update: raise --replay-size")
    if not (micro.a.batches and micro.b.batches) and (found := data.batch(micro)) and found.cause == "data-order":
        side = micro.pair.a if micro.b.batches else micro.pair.b
        alignment.obstruct(
            f"the batches cannot be matched: they differ at update {update}, and {side.who} takes its own "
            "from no DataLoader, which is where replay swaps them"
        )


def preparation(micro: MicroPair) -> Evidence | None:
    alignment = micro.context.alignment
    if alignment and not alignment.by_content and (unlike := first_unlike(micro.b.batches)):
        return PreparedOtherwise(subject=unlike[0], rows=[unlike[1]])
    return None
