"""Weights that a script changes outside the optimizer: between updates, or before it exits."""

from parity.compare.closeness import apart, elements, relative
from parity.compare.evidence import Evidence, Who
from parity.compare.pairing.micro import MicroPair
from parity.compare.pairing.pair import Gap, Pair, gap_rows


class Edited(Evidence):
    cause = "optimizer"

    def sentence(self, a: Who, b: Who) -> str:
        if self.side:
            return f"{self.side} changes its weights between updates, outside the optimizer, and the other does not."
        return "Both runs change their weights between updates, outside the optimizer, and not in the same way."


class OtherAtExit(Evidence):
    cause = "optimizer"

    def sentence(self, a: Who, b: Who) -> str:
        return (
            f"At exit the values of {self.subject or 'the weights'} differ {apart(self.distance)}: "
            "they were changed outside the optimizer."
        )


def between_updates(micro: MicroPair) -> Evidence | None:
    a, b = micro.pair.sides
    if a.update.edited == b.update.edited:
        return None
    micro.context.edited_apart = True
    if not micro.forward_suspect:
        return None
    if a.update.edited and b.update.edited:
        return None if micro.context.inexact else Edited()
    return Edited(side=a.who if a.update.edited else b.who)


def _seen_only_at_exit(pair: Pair) -> list[Gap]:
    """Tensors such as a saved running average. They have not changed since they were seen, so no digest has them."""
    gaps = []
    for number, other in pair.tensors.items():
        mine, theirs = pair.a.tensors[number], pair.b.tensors[other]
        late = mine.seen == theirs.seen == pair.a.updates and mine.kind != "cache"
        sketches = mine.sketch, theirs.sketch
        if late and mine.digest != theirs.digest and not pair.context.close(*sketches, elements(mine.layout)):
            gaps.append(Gap(pair.a.name(number), relative(*sketches), [sketch[0] for sketch in sketches]))
    return gaps


def at_exit(pair: Pair) -> Evidence | None:
    assert pair.a.end and pair.b.end
    if not (gaps := pair.gaps(pair.a.end.weights, pair.b.end.weights) or _seen_only_at_exit(pair)):
        return None
    return OtherAtExit(subject=gaps[0].name or None, rows=gap_rows(gaps, "norm"), distance=gaps[0].distance)
