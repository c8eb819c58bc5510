"""Backward passes that are known only in sum: those past an update's limit, and those that no step follows."""

from typing import Literal

from parity.compare.closeness import relative
from parity.compare.evidence import Evidence, Who
from parity.compare.pairing.pair import Pair
from parity.compare.stages.gradients import gradient_gaps
from parity.console import plural
from parity.trace.format import MAX_MICRO_BATCHES


class PastTheLimit(Evidence):
    vouches = False
    what: Literal["inputs", "losses", "gradients"]

    def sentence(self, a: Who, b: Who) -> str:
        limit = f"The first {MAX_MICRO_BATCHES:,} micro-batches agree, and a trace describes no more of an update"
        if self.what == "gradients":
            return f"{limit}. The gradients differ, and the cause may lie in any later micro-batch."
        return f"{limit} one by one. The {self.what} of the later ones differ."


class LaterInputs(PastTheLimit):
    cause = "data-content"


class LaterLosses(PastTheLimit):
    cause = "loss"


class LaterUnknown(PastTheLimit):
    cause = "gradient"


class OtherUnusedPasses(Evidence):
    cause = "evaluation"
    count: int

    def sentence(self, a: Who, b: Who) -> str:
        passes = plural(self.count, "backward pass")
        return f"After the last update both runs make {passes} with no step, and get other outputs or losses."


def past_the_limit(pair: Pair) -> Evidence | None:
    mine, theirs = pair.a.update.later, pair.b.update.later
    if min(len(side.update.micro) for side in pair.sides) < MAX_MICRO_BATCHES:
        return None
    if not pair.context.both_current:
        return LaterUnknown("gradients", alternatives=["data-content", "loss"]) if gradient_gaps(pair) else None
    if not (mine and theirs) or mine.losses == theirs.losses:
        return None
    if mine.data != theirs.data:
        return LaterInputs("inputs", alternatives=["data-order"])
    if pair.context.closeness and not gradient_gaps(pair):
        pair.context.inexact = True
        return None
    return LaterLosses("losses", alternatives=["forward", "rng"])


def unused_passes(pair: Pair) -> Evidence | None:
    assert pair.a.end and pair.b.end
    mine, theirs = pair.a.end.unused, pair.b.end.unused
    if not (mine or theirs):
        return None
    if not (mine and theirs) or mine.count != theirs.count or pair.context.alignment:
        pair.context.leave("the backward passes after the last update")
        return None
    pair.context.leave("the gradients of the backward passes after the last update, and any step made from them")
    if mine.digest == theirs.digest or pair.context.close([mine.loss], [theirs.loss]):
        return None
    row, distance = ["sum of the losses", mine.loss, theirs.loss], relative([mine.loss], [theirs.loss])
    return OtherUnusedPasses(mine.count, rows=[row], distance=distance, after_training=True)
