"""Holds update N + k of a whole run against update k of a resumed one. N is found from the weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from parity.compare.closeness import gap
from parity.compare.context import Context
from parity.compare.join import Join
from parity.compare.pairing.pair import Pair
from parity.compare.pairing.ranks import Pairs, RankWithRank
from parity.compare.pairing.tensors import match_tensors
from parity.compare.runs import Rank, Run
from parity.trace.format import Summary, combine, hexed
from parity.trace.reader import Trace
from parity.trace.schema import Update, Values

_SAME_NORM = 1e-6


def _follow(values: dict[int, Summary], rank: Rank) -> None:
    """Bring a rank's tensors up to its current update."""
    for number in range(len(values), len(rank.tensors)):
        values[number] = int(rank.tensors[number].digest, 16), rank.tensors[number].sketch
    for stage in (rank.update.weights, rank.update.buffers):
        values.update(stage.detail.summaries() if stage and stage.detail else {})


def whole_norm(run: Run, values: dict[int, dict[int, Summary]], number: int) -> float:
    """Of a tensor that may be sharded."""
    shards = {run.ranks[rank].tensors[number].shard: own[number][1][0] for rank, own in values.items() if number in own}
    return math.hypot(*shards.values())


def starting_values(run: Run) -> dict[int, dict[int, Summary]]:
    return {
        number: dict(enumerate((int(tensor.digest, 16), tensor.sketch) for tensor in rank.tensors))
        for number, rank in run.ranks.items()
    }


def _likeness(
    whole: Run, resumed: Run, now: dict[int, dict[int, Summary]], numbers: dict[int, int]
) -> tuple[int, float]:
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
            starts = starts or starting_values(resumed)
            norm = whole_norm(whole, now, number)
            distance = abs(norm - whole_norm(resumed, starts, other))
            equal = distance <= _SAME_NORM * norm
        same += equal and hexed(digest) != first.digest
        squares += distance**2
    return same, -squares if math.isfinite(squares) else -math.inf


def _opener(update: Update | None) -> object:
    return [micro.batch_fields() or micro.input_fields() for micro in update.micro[:1]] if update else None


def find_join(whole_trace: Trace, resumed_trace: Trace) -> Join:
    """Of updates with the same weights, that which the same batch follows, or else a save."""
    whole, resumed, join = Run(whole_trace), Run(resumed_trace), Join()
    if not (resumed.advance() and resumed.first and whole.first):
        join.obstacle = "made no update. If it resumed from the last checkpoint, name an earlier one"
        return join
    a, b = whole.first, resumed.first
    now: dict[int, dict[int, Summary]] = {number: {} for number in whole.ranks}
    best: tuple[float, ...] | None = None
    numbers, known, likeness = {}, 0, (0, -math.inf)
    while True:
        before, goes_on = whole.updates, whole.advance() and a.current is not None
        if len(a.tensors) != known:
            numbers, known = match_tensors(a.tensors, b.tensors), len(a.tensors)
        if not before and goes_on:
            likeness = _likeness(whole, resumed, starting_values(whole), numbers)
        saved = any(rank.saves for rank in whole.ranks.values())
        if best is None or (*likeness, _opener(a.current) == _opener(b.current), saved) > best:
            best, join.update = (*likeness, _opener(a.current) == _opener(b.current), saved), before
        if not goes_on:
            break
        for rank in whole.active:
            _follow(now[rank.number], rank)
        likeness = _likeness(whole, resumed, now, numbers)
    join.exact = best[0] > 0
    if a.end and a.end.weights.detail:
        final = a.end.weights.detail.summaries()
        copies = (n for n in final if n not in a.trained and a.tensors[n].kind == "parameter")
        join.moving = {n for n in copies if a.tensors[n].seen or hexed(final[n][0]) != a.tensors[n].digest}
        join.slots = list({name: None for state in a.end.states for name in state.slots})
    if join.exact and join.update == whole.updates:
        join.obstacle = (
            f"starts after update {join.update}, the last of the whole run. Resume from an earlier checkpoint"
        )
    join.update = min(join.update, max(0, whole.updates - 1))
    return join


def _key_alike(pair: Pair, values: Values | None, changed_only: bool) -> None:
    """A joint digest knows a tensor by its starting value. Give the resumed run's those of the whole run."""
    if values is None or values.detail is None:
        return
    starts = {other: pair.a.tensors[number].digest for number, other in pair.tensors.items()}
    found = values.detail.summaries().items()
    both = ((int(starts.get(number, pair.b.tensors[number].digest), 16), now) for number, (now, _) in found)
    values.digest = hexed(sum(combine(start, now) for start, now in both if not (changed_only and start == now)))


@dataclass
class AfterJoin(RankWithRank):
    def walk(self, context: Context, pairs: Pairs) -> Iterator[Pairs]:
        join, whole = self.join, context.runs[0]
        assert join
        while context.update < join.update and whole.advance():
            context.update += 1
            for rank in whole.active:
                _follow(join.values.setdefault(rank.number, {}), rank)
                join.saves.update({saved.file: saved for saved in rank.saves})
            yield {}
        for current in super().walk(context, pairs):
            for pair in current.values():
                if pair.a.updates == join.update + 1:
                    join.saves.update({saved.file: saved for saved in pair.a.saves})
                if pair.b.optimizer.steps == 1:
                    pair.b.optimizer.steps, pair.b.optimizer.taken_up = pair.a.optimizer.steps, pair.b.updates
                _key_alike(pair, pair.b.update.gradients, changed_only=False)
                _key_alike(pair, pair.b.update.weights, changed_only=True)
                _key_alike(pair, pair.b.update.buffers, changed_only=True)
            yield current
        for pair in pairs.values():
            _key_alike(pair, pair.b.end.weights if pair.b.end else None, changed_only=True)
