"""A resumed run's place in the data."""

from dataclasses import dataclass

from parity.compare.context import Context
from parity.compare.evidence import Evidence, Focus, found
from parity.compare.pairs import MicroPair, Pair, other_states
from parity.compare.runs import Run
from parity.trace.schema import Micro


@dataclass(frozen=True)
class Place:
    count: int
    """Of the batches before it, over all epochs."""
    epoch: int
    batch: int

    def __str__(self) -> str:
        return f"batch {self.batch} of epoch {self.epoch}"


def _examples(micro: Micro) -> object:
    return micro.identity() if micro.batches else micro.input_fields()[:1]


def _places(micro: MicroPair) -> tuple[Place, list[Place]]:
    """Where the whole run is, and wherever it has the resumed run's batch."""
    rank, wanted, epochs, count = micro.pair.a, _examples(micro.b), {"": 1}, 0
    expected, places = Place(0, 1, 1), []
    for update in micro.context.runs[0].updates_of(rank.number):
        for number, each in enumerate(update.micro, 1):
            if each.batches:
                epochs.pop("", None)
            source, place = (each.batches[0].source, each.batches[0].place) if each.batches else ("", count)
            here = Place(count, epochs.setdefault(source, len(epochs) + 1), place + 1)
            if (update.update, number) == (rank.updates, micro.number or 1):
                expected = here
            elif _examples(each) == wanted:
                places.append(here)
            count += bool(each.batches or not micro.a.batches)
    return expected, places


def _other_place(micro: MicroPair) -> Evidence | None:
    a, b = micro.records
    if not a.batches and other_states(a.drawn | a.rng, b.drawn | b.rng):
        return None  # The batch is drawn from a stream that was not restored.
    expected, places = _places(micro)
    shown = ([str(index) for batch in each.batches for index in batch.sampled()][:8] for each in micro.records)
    rows = [["example indices", *map(", ".join, shown)]] if a.batches and a.batches[0].indices else []
    seen = found("data-order", "new-order", expected=expected, side=micro.pair.b.who, rows=rows)
    if not micro.pair.resumes and expected.batch > 1 and b.batches and not b.batches[0].place:
        return seen.but(pattern="ends-early")
    if not places and not (a.batches and b.batches):  # Nothing shows that the inputs are examples of any loader.
        return found("data-order", "inputs", micro=micro.number, other_draws=False, focus=Focus.FORWARD)
    if not places:
        return seen
    place = min(places, key=lambda each: (each.epoch != expected.epoch, abs(each.count - expected.count)))
    return seen.but(pattern="shifted", found=place, shift=place.count - expected.count)


def _inside_a_window(pair: Pair) -> None:
    passes = [saved.passes for rank in pair.context.runs[0].active for saved in rank.saves if not saved.gone]
    if passes and all(passes):
        pair.context.outcome.obstruct(
            f"resumes in the middle of an accumulation window, after {passes[-1]} of {len(pair.a.update.micro)} "
            "backward passes, and no update has the gradients so far. Save just after an optimizer step"
        )


def position(micro: MicroPair) -> Evidence | None:
    pair, context, (a, b) = micro.pair, micro.context, micro.records
    first, alone = pair.resumes and micro.first, not context.outcome.found
    if not (pair.resumed and micro.both_called and micro.suspect) or "data-order" in context.causes:
        return None
    if _examples(a) == _examples(b):
        noisy = a.batch_fields() != b.batch_fields() and (first or alone)
        return found("rng", "augmentation", side=pair.b.who, alternatives=["data-content"]) if noisy else None
    if first:
        _inside_a_window(pair)
    loader = pair.a.loader()
    own_order = a.batches and ("rng" not in context.causes or (loader and "seed" in loader.settings))
    return _other_place(micro) if first or own_order or alone else None


def _global_batch(run: Run) -> set[int]:
    batches = [batch for micro in run.micro_batches() for batch in micro.batches[:1]]
    return {index for batch in batches for index in batch.sampled() or batch.example_digests()}


def position_on_another_layout(context: Context) -> Evidence | None:
    point, (whole, resumed) = context.resume_point, (Run(run.trace) for run in context.runs)
    if not (point and point.exact and resumed.advance()):
        return None
    first, shifts, size = _global_batch(resumed), [], 0
    while whole.advance():
        shift, examples = whole.updates - point.update - 1, _global_batch(whole)
        shifts += [shift] if examples == first else []
        size = size if shift else len(examples)
    if not first or size != len(first) or 0 in shifts:  # Another global batch size is a finding of its own.
        return None
    seen = found("data-order", "new-order", expected=None, side=context.sides[1], update=point.update + 1)
    seen = seen.but(displaces=lambda known: known.cause == "data-order")
    return seen.but(pattern="shifted", found=None, shift=min(shifts, key=abs)) if shifts else seen
