"""Weights that a script changes outside the optimizer: between updates, or before it exits."""

from parity.compare.closeness import apart, relative
from parity.compare.evidence import Evidence, Focus, Who
from parity.compare.pairing.gaps import Gap, gap_rows
from parity.compare.pairing.micro import MicroPair
from parity.compare.pairing.pair import Pair
from parity.trace.balance import elements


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
    if a.update.edited == b.update.edited or (micro.context.join and a.updates == micro.context.joined + 1):
        return None
    micro.context.edited_apart = True
    if not micro.forward_suspect:
        return None
    if a.update.edited and b.update.edited:
        return None if micro.context.inexact else Edited(focus=Focus.WEIGHTS)
    return Edited(side=a.who if a.update.edited else b.who, focus=Focus.WEIGHTS)


def _seen_late(pair: Pair) -> list[Gap]:
    """Tensors such as a running average, which first show after training has begun.

    One that has not changed since it was seen adds nothing to a joint digest.
    """
    assert pair.a.end and pair.b.end
    gaps, changed = [], set()
    if pair.a.end.weights.detail:
        final = pair.a.end.weights.detail.summaries()
        changed = {number for number, (digest, _) in final.items() if digest != int(pair.a.tensors[number].digest, 16)}
    for number, other in pair.tensors.items():
        mine, theirs = pair.a.tensors[number], pair.b.tensors[other]
        at_exit = mine.seen == theirs.seen == pair.a.updates
        still = mine.seen != theirs.seen and pair.a.end.weights.detail and number not in changed
        if not (at_exit or (still and pair.a.end.weights.digest == pair.b.end.weights.digest)) or mine.kind == "cache":
            continue
        sketches = mine.sketch, theirs.sketch
        if mine.digest != theirs.digest and not pair.context.close(*sketches, elements(mine.layout)):
            gaps.append(Gap(pair.a.name(number), relative(*sketches), [sketch[0] for sketch in sketches]))
    return gaps


def at_exit(pair: Pair) -> Evidence | None:
    assert pair.a.end and pair.b.end
    if not pair.context.update:
        return None
    if not (gaps := pair.gaps(pair.a.end.weights, pair.b.end.weights, weights=True) or _seen_late(pair)):
        return None
    rows = gap_rows(gaps, "norm")
    return OtherAtExit(
        subject=gaps[0].name or None, rows=rows, distance=gaps[0].distance, after_training=True, focus=Focus.WEIGHTS
    )
