"""How many backward passes make an update, when their gradients are cleared, and those known only in sum."""

from itertools import takewhile

from parity.compare.evidence import Evidence, found
from parity.compare.pairs import GlobalUpdate, Pair
from parity.compare.runs import Rank
from parity.compare.sketches import relative
from parity.compare.stages.gradients import gradient_gaps, raw_gaps
from parity.trace.format import MAX_MICRO_BATCHES


def window(pair: Pair) -> Evidence | None:
    later = (side.update.later.count if side.update.later and not pair.context.format_1 else 0 for side in pair.sides)
    mine, theirs = (len(side.update.micro) + more for side, more in zip(pair.sides, later, strict=True))
    if mine == theirs:
        return None
    row, longer = ["micro-batches", mine, theirs], pair.a if mine > theirs else pair.b
    cleared = not all(micro.kept for micro in longer.update.micro[1:])
    # Another optimizer's backward pass counts here too, and a sharded run may keep gradients out of sight.
    if cleared and pair.a.updates > 1 and longer.optimizer.of == 1 and not pair.context.runs[0].layout.sharded:
        return found("accumulation", "skips", side=longer.who, rows=[row], alternatives=["data-order"])
    unsure = [] if pair.a.updates == 1 else ["data-order"]
    return found("accumulation", "window", side=pair.b.who, rows=[row], alternatives=unsure)


def _steps_on_nothing(side: Rank) -> bool:
    since = takewhile(lambda event: event.name != "backward", reversed(side.optimizer.events))
    return not side.update.gradients.sketch[0] and any(event.name == "zero_grad" for event in since)


def zeroing(pair: Pair) -> Evidence | None:
    if len(idle := [side for side in pair.sides if _steps_on_nothing(side)]) == 1 and gradient_gaps(pair):
        row = ["gradient norm at the step", *(side.update.gradients.sketch[0] for side in pair.sides)]
        return found("accumulation", "clears-before-the-step", side=idle[0].who, rows=[row])
    for number, (mine, theirs) in enumerate(zip(pair.a.update.micro, pair.b.update.micro, strict=False), 1):
        if mine.kept == theirs.kept:
            continue
        if not (raw_gaps(pair) if pair.context.plan else gradient_gaps(pair)):
            return None
        keeps, clears = pair.ordered(mine.kept)
        row = [f"gradients before micro-batch {number}", *("kept" if x.kept else "cleared" for x in (mine, theirs))]
        seen = found("accumulation", "zeroing", micro=number, side=keeps.who if number == 1 else clears.who, rows=[row])
        if number == 1 and keeps.update.detail.leaked:
            return seen.but(pattern="leaked", where=keeps.at("builds this optimizer", keeps.optimizer.where))
        return seen
    return None


def whole_zeroing(whole: GlobalUpdate) -> Evidence | None:
    if not whole.proven_gap():
        return None
    left = [any(rank.update.micro[0].kept for rank in run.active if rank.update.micro) for run in whole.runs]
    if left[0] != left[1]:
        return found("accumulation", "zeroing", micro=1, side=whole.context.sides[left[1]])
    for run in whole.runs:
        later = run.active[0].update.micro[1:]
        # A sharded run may keep a window's earlier gradients out of sight.
        if later and not run.layout.sharded and not any(micro.kept for micro in later):
            return found("accumulation", "zeroing", micro=2, side=run.who)
    return None


def past_the_limit(pair: Pair) -> Evidence | None:
    mine, theirs = pair.a.update.later, pair.b.update.later
    if min(len(side.update.micro) for side in pair.sides) < MAX_MICRO_BATCHES:
        return None
    seen = found("gradient", "later", limit=MAX_MICRO_BATCHES, what=None, alternatives=["data-content", "loss"])
    if pair.context.format_1:
        return seen if gradient_gaps(pair) else None
    if not (mine and theirs) or mine.losses == theirs.losses:
        return None
    if mine.data != theirs.data:
        return seen.but(cause="data-content", what="inputs", alternatives=["data-order"])
    if pair.context.tolerance and not gradient_gaps(pair):
        pair.context.tolerate()
        return None
    return seen.but(cause="loss", what="losses", alternatives=["forward", "rng"])


def unused_passes(pair: Pair) -> Evidence | None:
    assert pair.a.end and pair.b.end
    mine, theirs = pair.a.end.unused, pair.b.end.unused
    if not (mine or theirs):
        return None
    if not (mine and theirs) or mine.count != theirs.count or pair.context.plan:
        pair.context.leave("the backward passes after the last update")
        return None
    pair.context.leave("the gradients of the backward passes after the last update, and any step made from them")
    if mine.digest == theirs.digest or pair.context.close([mine.loss], [theirs.loss]):
        return None
    row, distance = ["sum of the losses", mine.loss, theirs.loss], relative([mine.loss], [theirs.loss])
    return found("evaluation", "unused-passes", count=mine.count, rows=[row], distance=distance, after_training=True)
