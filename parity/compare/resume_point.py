"""Where a resumed run takes up a whole one. That is found from the weights, and never asked of the script."""

import math

from parity.compare.context import ResumePoint
from parity.compare.matching import match_tensors
from parity.compare.runs import Rank, Run
from parity.compare.sketches import gap
from parity.trace.format import Summary, hexed
from parity.trace.reader import Trace
from parity.trace.schema import Update

Held = dict[int, dict[int, Summary]]
"""By rank and tensor."""
_SAME_NORM = 1e-6


def follow(values: dict[int, Summary], rank: Rank) -> None:
    """Bring a rank's tensors up to its current update."""
    values.update({tensor.number: tensor.summary for tensor in rank.tensors[len(values) :]})
    for stage in (rank.update.weights, rank.update.buffers):
        values.update(stage.detail.summaries() if stage and stage.detail else {})


def _whole_norm(run: Run, values: Held, number: int) -> float:
    """Of a tensor that may be sharded."""
    shards = {run.ranks[rank].tensors[number].shard: own[number][1][0] for rank, own in values.items() if number in own}
    return math.hypot(*shards.values())


def _starting_values(run: Run) -> Held:
    return {number: {each.number: each.summary for each in rank.tensors} for number, rank in run.ranks.items()}


def _likeness(whole: Run, resumed: Run, now: Held, numbers: dict[int, int]) -> tuple[int, float]:
    """How many trained tensors have moved and are the same, and then how near the others are.

    Shards of other layouts have only their norms in common.
    """
    assert whole.first and resumed.first
    same, squares, starts = 0, 0.0, None
    for number, other in numbers.items():
        first, start = whole.first.tensors[number], resumed.first.tensors[other]
        if first.kind != "parameter":
            continue
        digest, sketch = now[whole.first.number][number]
        if first.shard == start.shard:
            equal, distance = hexed(digest) == start.digest, gap(sketch, start.sketch)
        else:
            starts = starts or _starting_values(resumed)
            norm = _whole_norm(whole, now, number)
            distance = abs(norm - _whole_norm(resumed, starts, other))
            equal = distance <= _SAME_NORM * norm
        same += equal and hexed(digest) != first.digest
        squares += distance**2
    return same, -squares if math.isfinite(squares) else -math.inf


def _opener(update: Update | None) -> object:
    return [micro.batch_fields() or micro.input_fields() for micro in update.micro[:1]] if update else None


def find_resume_point(whole_trace: Trace, resumed_trace: Trace) -> ResumePoint:
    """Of updates with the same weights, that which the same batch follows, or else a save."""
    whole, resumed, point = Run(whole_trace), Run(resumed_trace), ResumePoint()
    if not (resumed.advance() and resumed.first and whole.first):
        point.obstacle = "made no update. If it resumed from the last checkpoint, name an earlier one"
        return point
    a, b = whole.first, resumed.first
    now: Held = {number: {} for number in whole.ranks}
    best: tuple[float, ...] | None = None
    numbers, known, likeness = {}, 0, (0, -math.inf)
    while True:
        before, goes_on = whole.updates, whole.advance() and a.current is not None
        if len(a.tensors) != known:
            numbers, known = match_tensors(a.tensors, b.tensors), len(a.tensors)
        if not before and goes_on:
            likeness = _likeness(whole, resumed, _starting_values(whole), numbers)
        saved = any(rank.saves for rank in whole.ranks.values())
        if best is None or (*likeness, _opener(a.current) == _opener(b.current), saved) > best:
            best, point.update = (*likeness, _opener(a.current) == _opener(b.current), saved), before
        if not goes_on:
            break
        for rank in whole.active:
            follow(now[rank.number], rank)
        likeness = _likeness(whole, resumed, now, numbers)
    point.exact = best[0] > 0
    if a.end and a.end.weights.detail:
        final = a.final_values()
        copies = (n for n in final if n not in a.trained and a.tensors[n].kind == "parameter")
        point.moving = {n for n in copies if a.tensors[n].seen or hexed(final[n][0]) != a.tensors[n].digest}
        point.slots = list({name: None for state in a.end.states for name in state.slots})
    if point.exact and point.update == whole.updates:
        point.obstacle = (
            f"starts after update {point.update}, the last of the whole run. Resume from an earlier checkpoint"
        )
    point.update = min(point.update, max(0, whole.updates - 1))
    return point


def comes_to_it_again(whole_trace: Trace, again_trace: Trace, point: ResumePoint) -> bool:
    """Whether a second start of the whole run, recorded only from there on, has the very same weights."""
    whole, again = Run(whole_trace, limit=point.update).read_to_the_end(), Run(again_trace)
    if not (again.advance() and whole.first and again.first):
        return True  # Its failure is reported as it is.
    stages = (each.weights.detail for each in whole.first.optimizers.values() if each.weights)
    then = {number: summary for stage in stages if stage for number, summary in stage.summaries().items()}
    return all(each.summary[0] == then.get(each.number, each.summary)[0] for each in again.first.tensors)
