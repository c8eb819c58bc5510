"""A resumed run's place in the data."""

from dataclasses import dataclass

from parity.compare.evidence import Evidence, Row, Who
from parity.compare.pairing.micro import MicroPair, other_states
from parity.compare.pairing.pair import Pair
from parity.compare.stages.resuming import at_the_join, joined
from parity.console import plural
from parity.trace.schema import Micro


@dataclass(frozen=True)
class Place:
    count: int
    """Of the batches before it, over all epochs."""
    epoch: int
    batch: int

    def __str__(self) -> str:
        return f"batch {self.batch} of epoch {self.epoch}"


class Position(Evidence):
    cause = "data-order"
    expected: Place
    seeded: bool
    """Whether the sampler has a seed of its own."""


class BeganAgain(Position):
    epoch: int

    def sentence(self, a: Who, b: Who) -> str:
        if self.epoch == self.expected.epoch:
            return f"{b} begins epoch {self.epoch} again, and so repeats {plural(self.expected.batch - 1, 'batch')}."
        return f"{b} begins again with the first batch of epoch {self.epoch}, where {a} goes on with {self.expected}."


class OtherEpoch(Position):
    epoch: int

    def sentence(self, a: Who, b: Who) -> str:
        return f"{b} goes on at the right place in epoch {self.expected.epoch}, but in the order of epoch {self.epoch}."


class Shifted(Position):
    found: Place

    def sentence(self, a: Who, b: Who) -> str:
        shift = self.found.count - self.expected.count
        what = f"{'skips' if shift > 0 else 'repeats'} {plural(abs(shift), 'batch')}"
        return f"{b} {what}: it goes on with {self.found}, and {a} with {self.expected}."


class NewOrder(Position):
    def sentence(self, a: Who, b: Who) -> str:
        return f"Where {a} goes on with {self.expected}, {b} takes a batch that {a} never has: it is in another order."


class EndsEarly(Position):
    def sentence(self, a: Who, b: Who) -> str:
        return f"{b} resumes with the right batch, but begins another pass where {a} goes on with {self.expected}."


class OtherNoise(Evidence):
    cause = "rng"

    def sentence(self, a: Who, b: Who) -> str:
        return f"{b} goes on with the right examples, but they come out differently, as after another augmentation."


def _examples(micro: Micro) -> object:
    """What tells one batch from another, whatever is done to it at random."""
    return [batch.indices or batch.fields for batch in micro.batches] or micro.input_fields()[:1]


def _places(micro: MicroPair) -> tuple[Place, list[Place]]:
    """Where the whole run is, and wherever it has the resumed run's batch."""
    rank, wanted, epochs, count = micro.pair.a, _examples(micro.b), {"": 1}, 0
    expected, found = Place(0, 1, 1), []
    for update in micro.context.runs[0].updates_of(rank.number):
        for number, each in enumerate(update.micro, 1):
            if each.batches:
                epochs.pop("", None)
            source, place = (each.batches[0].source, each.batches[0].place) if each.batches else ("", count)
            here = Place(count, epochs.setdefault(source, len(epochs) + 1), place + 1)
            if (update.update, number) == (rank.updates, micro.number or 1):
                expected = here
            elif _examples(each) == wanted:
                found.append(here)
            count += bool(each.batches or not micro.a.batches)
    return expected, found


def _what_happened(micro: MicroPair) -> Evidence | None:
    (expected, found), loader = _places(micro), micro.pair.b.loader() or micro.pair.a.loader()
    seeded, side = bool(loader and "seed" in loader.settings), micro.pair.b.who
    shown = ([str(index) for batch in each.batches for index in batch.sampled()][:8] for each in micro.records)
    rows: list[Row] = (
        [["example indices", *map(", ".join, shown)]] if micro.a.batches and micro.a.batches[0].indices else []
    )
    if not micro.a.batches and other_states(micro.a.drawn | micro.a.rng, micro.b.drawn | micro.b.rng):
        return None  # The batch is drawn from a stream that was not restored.
    if not at_the_join(micro.pair) and expected.batch > 1 and micro.b.batches and not micro.b.batches[0].place:
        return EndsEarly(expected, seeded, side=side, rows=rows)
    if not found:
        return NewOrder(expected, seeded, side=side, rows=rows)
    place = min(found, key=lambda each: (each.epoch != expected.epoch, abs(each.count - expected.count)))
    if place.epoch != expected.epoch and place.batch == expected.batch:
        return OtherEpoch(expected, seeded, place.epoch, side=side, rows=rows)
    if place.batch == 1 and place.count < expected.count:
        return BeganAgain(expected, seeded, place.epoch, side=side, rows=rows)
    return Shifted(expected, seeded, place, side=side, rows=rows)


def _inside_a_window(pair: Pair) -> str | None:
    passes = [saved.passes for rank in pair.context.runs[0].active for saved in rank.saves if not saved.gone]
    if not (at_the_join(pair) and passes and all(passes)):
        return None
    return (
        f"resumes in the middle of an accumulation window, after {passes[-1]} of {len(pair.a.update.micro)} backward "
        "passes, and no update has the gradients so far. Save just after an optimizer step"
    )


def position(micro: MicroPair) -> Evidence | None:
    pair, context, (a, b) = micro.pair, micro.context, micro.records
    first = at_the_join(pair) and (micro.number or 1) == 1
    if not (joined(pair) and context.join and micro.both_called and micro.suspect) or "data-order" in context.causes:
        return None
    if _examples(a) == _examples(b):
        noisy = a.batch_fields() != b.batch_fields() and (first or not context.findings)
        return OtherNoise(side=pair.b.who, alternatives=["data-content"]) if noisy else None
    if first and (obstacle := _inside_a_window(pair)):
        context.join.obstacle = obstacle
    loader = pair.a.loader()
    own_order = a.batches and ("rng" not in context.causes or (loader and "seed" in loader.settings))
    return _what_happened(micro) if first or own_order or not context.findings else None
