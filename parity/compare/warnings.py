"""Faults that one run shows by itself. Each has a check, listed in `AT_UPDATES` or `AT_THE_END`."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from parity.compare.evidence import Evidence, found
from parity.compare.runs import Rank, Run
from parity.compare.stages.randomness import noise_of
from parity.trace.schema import Batch, EvaluatedSet, LoaderInfo, Micro

_ENOUGH = 8
"""Examples or batches that must all come round again before chance is ruled out."""
_MOST_EXAMPLES = 1 << 26
_ROUNDING = 1e-5


class Watch:
    """A check that must remember earlier updates."""

    def at_update(self, run: Run) -> Evidence | None:
        return None

    def at_end(self, run: Run) -> Evidence | None:
        return None


class _Drift(Watch):
    def at_update(self, run: Run) -> Evidence | None:
        if not (odd := run.odd_rank([rank.update.weights for rank in run.active])):
            return None
        seen = found("ranks-drift", "weights", first=odd[1].number, side=odd[1].who, rank=odd[0].number)
        return seen.but(unaveraged=run.synced is False, ddp="DDP" in run.setup, own=odd[1].own)


class _DropoutOff(Watch):
    def at_update(self, run: Run) -> Evidence | None:
        rank = run.active[0]
        off = any(micro.modes.dropout_off and not micro.modes.dropout_on for micro in rank.update.micro)
        return found("dropout-in-eval-mode", "off", side=rank.who, rank=rank.number) if off else None


class _SameOrder(Watch):
    def __init__(self) -> None:
        self._begin()

    def _begin(self) -> None:
        self.opening: list[object] = []
        self.previous: object = None
        self.seen = self.matched = self.period = self.repeat_at = 0

    def at_update(self, run: Run) -> Evidence | None:
        rank = run.active[0]
        if rank.trainings[-1] == rank.updates:  # Another model may rightly see the same order.
            self._begin()
        if any(self._repeats(micro.identity(), rank.updates) for micro in rank.update.micro):
            return found(
                "same-order-each-epoch", "second-epoch", side=rank.who, update=self.repeat_at, rank=rank.number
            )
        return None

    def _repeats(self, batch: object, update: int) -> bool:
        if not batch or batch == self.previous:
            return False
        self.previous = batch
        if self.matched < len(self.opening) and batch == self.opening[self.matched]:
            if not self.matched:
                self.period, self.repeat_at = self.seen, update
            self.matched += 1
        else:
            self.matched = 0
            if len(self.opening) < _ENOUGH:
                self.opening.append(batch)
        self.seen += 1
        return self.period > 1 and self.matched == min(self.period, _ENOUGH)


def _same_examples(a: Micro, b: Micro) -> bool:
    """Equal indices are not enough, as each rank may hold its own shard. The last field is usually the label."""
    mine, theirs = (micro.batch_fields() or micro.input_fields() for micro in (a, b))
    return bool(mine) and (mine == theirs or (a.identity() == b.identity() and mine[-1:] == theirs[-1:]))


class _SameExamples(Watch):
    shared = 0

    def at_update(self, run: Run) -> None:
        openers = [micro for rank in run.active[:2] for micro in rank.update.micro[:1]]
        self.shared += not run.layout.tensor_parallel and len(openers) == 2 and _same_examples(*openers)

    def at_end(self, run: Run) -> Evidence | None:
        seen = found("ranks-see-same-examples", "batches", side=run.who, update=1, rank=1)
        return seen if self.shared > run.updates / 2 else None


class _StillWeights(Watch):
    def __init__(self) -> None:
        self.shares: dict[int, float] = {}
        """Of each tensor's gradient in its optimizer's first step, to the largest."""

    def at_update(self, run: Run) -> None:
        rank = run.active[0]
        if rank.optimizer.steps == 1 and (detail := rank.update.gradients.detail):
            norms = {number: sketch[0] for number, (_, sketch) in detail.summaries().items()}
            largest = max(norms.values(), default=0)
            self.shares |= {number: norm / largest for number, norm in norms.items() if largest}

    def _cancelled(self, rank: Rank, number: int) -> bool:
        """A bias before a norm or a softmax gets only rounding error for a gradient."""
        return "," not in rank.tensors[number].layout and self.shares.get(number, 1) < _ROUNDING

    def at_end(self, run: Run) -> Evidence | None:
        if not (rank := run.first):
            return None
        holders = run.ranks.values() if run.layout.sharded else [rank]  # A shard may be empty, or hold unused rows.
        unchanged = rank.trained.intersection(*(each.unchanged() for each in holders))
        if not (still := sorted(number for number in unchanged if not self._cancelled(rank, number))):
            return None
        dtype = rank.tensors[still[0]].layout.partition("[")[0]
        half = dtype if "float16" in dtype and self.shares.get(still[0]) and any(rank.optimizer.lr) else None
        seen = found("weights-never-change", "at-exit", count=len(still), of=len(rank.trained), half=half)
        return seen.but(subject=rank.name(still[0]), rank=rank.number)


def _batches(rank: Rank) -> Iterator[Batch]:
    return (batch for micro in rank.update.micro for batch in micro.batches[:1])


@dataclass
class _Epoch:
    source: str
    loader: LoaderInfo
    of: int | None
    batches: int = 0
    examples: Counter[int] = field(default_factory=Counter)


class _NeverSeen(Watch):
    """Judges the first epoch, if every rank trains on all of it."""

    def __init__(self) -> None:
        self.epochs: dict[int, _Epoch] = {}
        self.seen, self.largest, self.done = bytearray(), 0, False

    def at_update(self, run: Run) -> Evidence | None:
        for rank in () if self.done else run.active:
            for batch in _batches(rank):
                self._take(rank.number, batch)
        whole = [epoch for epoch in self.epochs.values() if epoch.batches == epoch.loader.batches]
        if self.done or not whole or len(whole) < run.world:
            return None
        self.done, missing = True, self.seen.count(0)
        seen = found("examples-never-seen", "first-epoch", missing=missing, of=len(self.seen), loader=whole[0].loader)
        return seen.but(side=run.who) if missing > (self.largest + 1) * run.world else None

    def _take(self, rank: int, batch: Batch) -> None:
        if rank not in self.epochs:
            loader = batch.detail and batch.detail.opens
            if not (loader and loader.sharded and batch.of and batch.of <= _MOST_EXAMPLES):
                self.done = True
                return
            self.seen = self.seen or bytearray(batch.of)
            self.epochs[rank] = _Epoch(batch.source, loader, batch.of)
        if (epoch := self.epochs[rank]).source != batch.source:
            return
        epoch.batches, self.largest = epoch.batches + 1, max(self.largest, batch.examples)
        if epoch.of != len(self.seen) or not all(0 <= index < len(self.seen) for index in batch.sampled() or [-1]):
            self.done = True
            return
        for index in batch.sampled():
            self.seen[index] = 1


class _Repeated(Watch):
    """Judges a stream's first pass after each round of its workers."""

    _ROUNDS = 16
    epoch: _Epoch | None = None
    done = False

    def at_update(self, run: Run) -> Evidence | None:
        for batch in () if self.done else _batches(run.active[0]):
            if self.epoch is None and batch.detail and batch.detail.opens:
                self.epoch = _Epoch(batch.source, batch.detail.opens, batch.of)
            epoch, workers = self.epoch, self.epoch.loader.workers if self.epoch else 0
            if not epoch or epoch.of or workers < 2 or epoch.batches > self._ROUNDS * workers:
                self.done = True
                return None
            if epoch.source != batch.source:
                continue
            epoch.batches += 1
            epoch.examples.update(batch.example_digests())
            counts = list(epoch.examples.values())
            if not any(count % workers for count in (*counts, epoch.batches)) and counts.count(workers) >= _ENOUGH:
                return found(
                    "examples-repeat", "workers", count=sum(counts) // workers, loader=epoch.loader, side=run.who
                )
        return None


def _evaluated(run: Run) -> Iterator[EvaluatedSet]:
    return (each for end in run.ends for each in end.detail.evaluated)


def _padded(run: Run) -> Evidence | None:
    data = next((each for each in _evaluated(run) if each.padded), None)
    return found("evaluation-repeats", "padded", data=data, side=run.who) if data else None


class _EvaluatesInTrainMode(Watch):
    layers_on = False

    def at_update(self, run: Run) -> None:
        modes = [each.modes for each in (*run.early_evaluations, *run.evaluations)]
        self.layers_on = self.layers_on or any(each.dropout_on or each.norm_on or not each.eval for each in modes)

    def at_end(self, run: Run) -> Evidence | None:
        self.at_update(run)
        for data in _evaluated(run):
            count = max(data.with_dropout, data.with_statistics)
            if count > 1:  # One batch may only be a look at the shapes.
                seen = found("evaluates-in-train-mode", "batches", data=data, count=count, side=run.who)
                return seen.but(functional=not self.layers_on)
        return None


def _same_noise(run: Run) -> Evidence | None:
    if not (noise := noise_of(run, across_ranks=True)):
        return None
    return found("repeated-noise", "draws", noise=noise, side=run.who, subject=noise.first.generator, update=1)


def _not_loaded(run: Run) -> Evidence | None:
    load = next((load for end in run.ends for load in end.detail.missed_loads), None)
    return (
        found("weights-not-loaded", "missed", load=load, side=run.who, subject=load.first, update=1) if load else None
    )


AT_UPDATES = (
    _Drift,
    _DropoutOff,
    _SameOrder,
    _SameExamples,
    _StillWeights,
    _NeverSeen,
    _Repeated,
    _EvaluatesInTrainMode,
)
AT_THE_END: tuple[Callable[[Run], Evidence | None], ...] = (_padded, _same_noise, _not_loaded)
