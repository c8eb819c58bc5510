"""From two runs that were each left to themselves, works out how to deal the first one's examples to the second."""

from collections import Counter
from dataclasses import dataclass, field

from parity.compare.context import Context
from parity.compare.equivalence.batches import Global, groups
from parity.compare.equivalence.wholes import Whole, same_values
from parity.compare.evidence import Evidence, Row, Who
from parity.compare.pairing.pair import Pair
from parity.compare.pairing.ranks import Pairs
from parity.compare.replay.aligner import Aligner
from parity.compare.replay.epochs import Epoch, OrderFault
from parity.compare.runs import Run
from parity.compare.stages.dealt import micros
from parity.trace.format import MAX_MICRO_BATCHES


class OtherGlobalBatch(Evidence):
    cause = "data-order"
    sizes: tuple[int, int]
    repeating: bool

    def sentence(self, a: Who, b: Who) -> str:
        text = f"The global batch has {self.sizes[0]} examples in {a}, and {self.sizes[1]} in {b}."
        return f"{text} Every rank of {self.side} takes the same ones." if self.repeating else text


@dataclass
class Dealt:
    """What is known of one update before anything is scored."""

    leaders: list[list[int]]
    """For each side, the place of one rank for each share of the data."""
    same_examples: bool = True
    skipped: list[bool] = field(default_factory=list)
    unsure: str | None = None


def _layout(run: Run) -> list[list[list[str]]]:
    return [[[f.layout.partition(",")[0] for f in m.input_fields()[:1]] for m in r.update.micro] for r in run.active]


def _examples(whole: Global) -> Counter[int]:
    leaders = (group[0] for group in whole.groups)
    return Counter(digest for rank in leaders for micro in rank.update.micro for digest in micro.example_digests())


class Dealer(Aligner):
    def __init__(self, starts: tuple[dict[int, Whole], dict[int, Whole]]) -> None:
        super().__init__()
        self.updates: dict[int, Dealt] = {}
        self.halves: set[int] = set()
        """The first run's numbers of the tensors that either keeps in half precision."""
        self.tensors: dict[int, int] = {}
        self._starts, self._indexed, self._same_layout = starts, True, True
        self._rows: set[tuple[int, ...]] = set()

    def watch(self, context: Context, pairs: Pairs) -> None:
        if context.parted:
            return
        for pair in pairs.values():
            self._follow(pair)
        if any(rank.update.later for run in context.runs for rank in run.active):
            self.alignment.obstruct(f"an update has more than {MAX_MICRO_BATCHES:,} micro-batches")
        leaders = [[run.active.index(group[0]) for group in groups(run, loaded=False)] for run in context.runs]
        skipped = [any(rank.update.skipped for rank in run.active) for run in context.runs]
        dealt = self.updates[context.update] = Dealt(leaders, skipped=skipped)
        same_layout = _layout(context.runs[0]) == _layout(context.runs[1])
        self._same_layout = self._same_layout and (same_layout or context.update > 1)
        slots = {max((len(m.batches) for m in r.update.micro), default=0) for run in context.runs for r in run.active}
        if min(slots) and len(slots) > 1:
            self.alignment.obstruct("the runs take an update's batches from other numbers of DataLoaders")
        for slot in range(min(slots)):
            self._deal(context, pairs, slot)
        noise = any(micro.drawn for run in context.runs for micro in micros(run))
        if dealt.same_examples and (not min(slots) or (noise and not same_layout)):
            self._deal(context, pairs, None)
        drawing = [run.who for run in context.runs if any(micro.rng for micro in micros(run))]
        if drawing and not (same_layout and self._same_layout and len(drawing) == 2):
            dealt.unsure = (
                f"{drawing[-1]} draws random numbers as it trains, besides dropout, and those cannot be dealt"
            )

    def _deal(self, context: Context, pairs: Pairs, slot: int | None) -> None:
        a, b = (Global(run, slot) for run in context.runs)
        dealt = self.updates[context.update]
        epochs = self._note_epochs(context, a, b) if slot == 0 else []
        if not (a.parts and b.parts):
            dealt.unsure = "no model is seen to be given a batch, so there is none to deal"
        elif a.size != b.size:
            dealt.same_examples = False
            self._other_size(context, a, b, epochs)
        else:
            if self._indexed and slot == 0 and a.repeats != b.repeats and len((b if b.repeats else a).groups) > 1:
                side = context.sides[b.repeats]
                self._report(context, OrderFault("shared examples", 1, side=side, update=context.update))
            mine, theirs = _examples(a), _examples(b)
            if mine != theirs and slot is not None:
                self.alignment.neutralise("data-order", context.update, "another order, or another deal to ranks")
            loaded = any(micro.batches for run in context.runs for micro in micros(run))
            if mine and mine == theirs and mine.total() >= a.size and not loaded and not self._same_layout:
                return  # It has the same examples by itself, with whatever else goes with them.
            for rank, deals in a.dealt_to(b).items():
                script = self._script(pairs[rank])
                (script.inline if slot is None else script.resharded).update(deals)

    def _note_epochs(self, context: Context, a: Global, b: Global) -> list[Epoch]:
        if a.of and b.of and a.of != b.of:  # Each rank may hold a share of the data set, under indices of its own.
            sizes = [{of, of * len(whole.groups)} for of, whole in ((a.of, a), (b.of, b))]
            shared_out = any(abs(x - y) < len(a.groups) + len(b.groups) - 1 for x in sizes[0] for y in sizes[1])
            self._indexed = self._indexed and not (shared_out and abs(a.of - b.of) > len(a.groups) + len(b.groups))
        self._rows.update(part.row for part in (*a.parts, *b.parts))
        both = zip(self._habits, (a, b), strict=True)
        epochs = [habits.epochs.add(0, context.update, whole.as_one_batch(self._indexed)) for habits, whole in both]
        if len(self._rows) > 1 and not all(epoch.size for epoch in epochs):
            for epoch in epochs:  # Known only by content, which padding changes.
                epoch.whole = False
        return epochs

    def _other_size(self, context: Context, a: Global, b: Global, epochs: list[Epoch]) -> None:
        size = max(a.of or 0, b.of or 0)
        ending = [len(epoch.indices[0] or epoch.examples[0]) > size - epoch.largest_batch for epoch in epochs]
        if size and ending and all(ending) and epochs[0].largest_batch == epochs[1].largest_batch:
            self.alignment.leave("each epoch's last update, whose batch the runs fill up in other ways")
            return
        counted = all(part.batch and part.batch.indices for part in (*a.parts, *b.parts))
        if not counted and len({part.row for part in (*a.parts, *b.parts)}) > 1:
            self.alignment.obstruct("the examples in a batch cannot be counted: they do not lie along its first axis")
            return
        smaller = a if a.size < b.size else b
        repeating = smaller.repeats and "tensor parallel" not in smaller.run.setup
        rows: list[Row] = [["global batch", a.size, b.size], ["ranks x micro-batches x examples", str(a), str(b)]]
        side = smaller.run.who if repeating else b.run.who
        if not any(isinstance(found.evidence, OtherGlobalBatch) for found in self.alignment.findings):
            self._report(
                context, OtherGlobalBatch((a.size, b.size), repeating, side=side, rows=rows, update=context.update)
            )
            self.alignment.leave("the gradients of the updates whose global batches differ")

    def _same_start(self, pair: Pair, number: int) -> bool:
        mine, theirs = self._starts[0].get(number), self._starts[1].get(pair.tensors[number])
        if mine is None or theirs is None:
            return super()._same_start(pair, number)
        return same_values(mine, theirs, number in self.halves)

    def finish(self, context: Context, pairs: Pairs) -> None:
        a = context.runs[0]
        for run in context.runs:
            if len({str([(t.name, t.layout) for t in rank.tensors if not t.seen]) for rank in run.ranks.values()}) > 1:
                self.alignment.obstruct(f"the ranks of {run.who} hold other layers, as in pipeline parallelism")
        for pair in list(pairs.values())[:1]:
            self.tensors = pair.tensors
            layouts = {n: pair.a.tensors[n].layout + pair.b.tensors[other].layout for n, other in pair.tensors.items()}
            self.halves = {number for number, both in layouts.items() if "float16" in both}
        super().finish(context, pairs)
        if any(isinstance(found.evidence, OtherGlobalBatch) for found in self.alignment.findings):
            self.alignment.in_step_until = self.alignment.in_step_until or 0
        for pair in pairs.values():
            script = self._script(pair)
            script.random_state = self._same_layout
            script.by_index = self._indexed and not self.alignment.by_content
            script.sources += [number for number in a.ranks if number != pair.a.number] if pair.a.sharded else []

    def _evaluation(self, context: Context, pairs: Pairs) -> None:
        """Each run evaluates by itself."""
