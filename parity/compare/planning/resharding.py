"""Works out how to reshard the first run's examples for the second, whatever its layout."""

from collections import Counter
from dataclasses import dataclass, field

from parity.compare.context import Context
from parity.compare.counterparts import Counterparts
from parity.compare.evidence import Row, found
from parity.compare.pairing import Pairs
from parity.compare.pairs import Pair
from parity.compare.planning.epochs import Epoch
from parity.compare.planning.global_batch import BatchParts, groups
from parity.compare.planning.replay import ReplayPlanner
from parity.compare.runs import ParamId, Run
from parity.compare.wholes import Whole, same_values
from parity.trace.format import MAX_MICRO_BATCHES


@dataclass
class PlannedUpdate:
    """What is known of one update before anything is scored."""

    leaders: list[list[int]]
    """For each side, the place of one rank for each share of the data."""
    same_examples: bool = True
    skipped: list[bool] = field(default_factory=list)
    unsure: str | None = None


def _layout(run: Run) -> list[list[list[str]]]:
    return [[[f.layout.partition(",")[0] for f in m.input_fields()[:1]] for m in r.update.micro] for r in run.active]


def _examples(whole: BatchParts) -> Counter[int]:
    leaders = (group[0] for group in whole.groups)
    return Counter(digest for rank in leaders for micro in rank.update.micro for digest in micro.example_digests())


class ReshardingPlanner(ReplayPlanner):
    def __init__(self, counterparts: Counterparts, starts: list[dict[int, Whole]], widened: bool = False) -> None:
        super().__init__()
        self._widened = widened
        self.updates: dict[int, PlannedUpdate] = {}
        self.counterparts = counterparts
        self._starts, self._indexed, self._same_layout = starts, True, True
        self._other_global_batch = False
        self._rows: set[tuple[int, ...]] = set()

    def watch(self, context: Context, pairs: Pairs) -> None:
        if context.parted:
            return
        for pair in pairs.values():
            self._follow(pair)
        if any(rank.update.later for run in context.runs for rank in run.active):
            self.plan.obstruct(f"an update has more than {MAX_MICRO_BATCHES:,} micro-batches")
        leaders = [[run.active.index(group[0]) for group in groups(run, loaded=False)] for run in context.runs]
        skipped = [any(rank.update.skipped for rank in run.active) for run in context.runs]
        planned = self.updates[context.update] = PlannedUpdate(leaders, skipped=skipped)
        same_layout = _layout(context.runs[0]) == _layout(context.runs[1])
        self._same_layout = self._same_layout and (same_layout or context.update > 1)
        slots = {max((len(m.batches) for m in r.update.micro), default=0) for run in context.runs for r in run.active}
        if all(any(micro.batches for micro in run.micro_batches()) for run in context.runs):
            slots.discard(0)  # A pipeline's middle stage needs no loader.
        if min(slots) and len(slots) > 1:
            self.plan.obstruct("the runs take an update's batches from other numbers of DataLoaders")
        for slot in range(min(slots)):
            self._reshard(context, pairs, slot)
        noise = any(micro.drawn for run in context.runs for micro in run.micro_batches())
        if planned.same_examples and (not min(slots) or (noise and not same_layout)):
            self._reshard(context, pairs, None)
        drawing = [run.who for run in context.runs if any(micro.rng for micro in run.micro_batches())]
        if drawing and not (same_layout and self._same_layout and len(drawing) == 2):
            planned.unsure = (
                f"{drawing[-1]} draws random numbers as it trains, besides dropout, and those cannot be resharded"
            )

    def _reshard(self, context: Context, pairs: Pairs, slot: int | None) -> None:
        a, b = (BatchParts(run, slot) for run in context.runs)
        planned = self.updates[context.update]
        epochs = self._note_epochs(context, a, b) if slot == 0 else []
        if not (a.parts and b.parts):
            planned.unsure = "no model is seen to be given a batch, so there is none to reshard"
        elif a.size != b.size:
            planned.same_examples = False
            self._other_size(context, a, b, epochs)
        else:
            if self._indexed and slot == 0 and a.repeats != b.repeats and len((b if b.repeats else a).groups) > 1:
                side = context.sides[b.repeats]
                self._report(found("data-order", "shared-examples", side=side, update=context.update))
            mine, theirs = _examples(a), _examples(b)
            if mine != theirs and slot is not None:
                self.plan.neutralise("data-order", context.update, "another order, or another split among ranks")
            loaded = any(micro.batches for run in context.runs for micro in run.micro_batches())
            if mine and mine == theirs and mine.total() >= a.size and not loaded and not self._same_layout:
                return  # It has the same examples by itself, with whatever else goes with them.
            for rank, shares in a.resharded_for(b).items():
                own = self._for_rank(pairs[rank])
                (own.inline if slot is None else own.resharded).update(shares)

    def _note_epochs(self, context: Context, a: BatchParts, b: BatchParts) -> list[Epoch]:
        if a.of and b.of and a.of != b.of:  # Each rank may hold a share of the data set, under indices of its own.
            sizes = [{of, of * len(whole.groups)} for of, whole in ((a.of, a), (b.of, b))]
            shared_out = any(abs(x - y) < len(a.groups) + len(b.groups) - 1 for x in sizes[0] for y in sizes[1])
            self._indexed = self._indexed and not (shared_out and abs(a.of - b.of) > len(a.groups) + len(b.groups))
        self._rows.update(part.row for part in (*a.parts, *b.parts))
        both = zip(self._histories, (a, b), strict=True)
        epochs = [history.epochs.add(0, context.update, whole.as_one_batch(self._indexed)) for history, whole in both]
        if len(self._rows) > 1 and not all(epoch.size for epoch in epochs):
            for epoch in epochs:  # Known only by content, which padding changes.
                epoch.whole = False
        return epochs

    def _other_size(self, context: Context, a: BatchParts, b: BatchParts, epochs: list[Epoch]) -> None:
        size = max(a.of or 0, b.of or 0)
        ending = [len(epoch.indices[0] or epoch.examples[0]) > size - epoch.largest_batch for epoch in epochs]
        if size and ending and all(ending) and epochs[0].largest_batch == epochs[1].largest_batch:
            self.plan.leave("each epoch's last update, whose batch the runs fill up in other ways")
            return
        counted = all(part.batch and part.batch.indices for part in (*a.parts, *b.parts))
        if not counted and len({part.row for part in (*a.parts, *b.parts)}) > 1:
            self.plan.obstruct("the examples in a batch cannot be counted: they do not lie along its first axis")
            return
        smaller = a if a.size < b.size else b
        repeating = smaller.repeats and not smaller.run.layout.tensor_parallel
        rows: list[Row] = [["global batch", a.size, b.size], ["ranks x micro-batches x examples", str(a), str(b)]]
        side = smaller.run.who if repeating else b.run.who
        if not self._other_global_batch:
            self._other_global_batch = True
            self._report(
                found("data-order", "global-batch", repeating=repeating, side=side, rows=rows, update=context.update)
            )
            self.plan.leave("the gradients of the updates whose global batches differ")

    def _place(self, pair: Pair, number: int) -> int:
        return self.counterparts.sides[0].numbers[pair.a.number][number]

    def _namesakes(self, side: int) -> set[ParamId]:
        return self.counterparts.sides[side].shared_names()

    def _same_start(self, pair: Pair, number: int) -> bool:
        place = self._place(pair, number)
        mine, theirs = self._starts[0].get(place), self._starts[1].get(self.counterparts.tensors.get(place, -1))
        if mine is None or theirs is None:
            return super()._same_start(pair, number)
        # Widened weights may have been rounded on disk. A run that follows the tape checks that they are no more.
        return same_values(mine, theirs, self._widened or place in self.counterparts.halves)

    def _finish(self, context: Context, pairs: Pairs) -> None:
        a, first = context.runs[0], self.counterparts.sides[0]
        super()._finish(context, pairs)
        if self._other_global_batch:
            self.plan.in_step_until = self.plan.in_step_until or 0
        for pair in pairs.values():
            own = self._for_rank(pair)
            own.random_state = self._same_layout
            own.by_index = self._indexed and not self.plan.by_content
            own.sources += [n for n in a.ranks if n not in own.sources] if a.layout.sharded or first.split else []
            own.places = first.numbers if first.split else {}

    def _evaluation(self, context: Context, pairs: Pairs) -> None:
        """Each run evaluates by itself."""
