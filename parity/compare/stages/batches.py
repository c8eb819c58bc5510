"""The batch: other examples, or the same ones prepared differently."""

from parity.compare.evidence import Evidence, Focus, Row, explained_by, found
from parity.compare.outcome import NotCovered, Outcome
from parity.compare.pairs import MicroPair, agree, contents, other_states
from parity.compare.runs import Rank, Run
from parity.compare.sketches import relative
from parity.trace.format import OTHER_FIELDS
from parity.trace.schema import Field, Micro

ROUNDED_INPUTS = "the bits of real-valued inputs, for which only the outputs vouch"
_TARGET = "the loss's target"


def _differs(micro: MicroPair) -> bool:
    a, b = micro.records
    both_have_targets = bool(a.loss.target and b.loss.target)
    other_targets = both_have_targets and a.loss.target != b.loss.target
    if not (a.batches and b.batches):
        return other_targets or (micro.inputs_differ_first and (micro.same_calls or micro.outputs != "same"))
    # A field is accounted for if the other side has it, from its loader or after preparing it in the step.
    odd = [contents(x.batch_fields()) - contents(y.batch_fields() + y.input_fields()) for x, y in ((a, b), (b, a))]
    if not all(odd):
        return False
    return micro.inputs_differ_first or (micro.outputs == "same" and (other_targets or not both_have_targets))


def _drift(micro: MicroPair) -> float | None:
    """If the batches differ only in real numbers, as another CPU's may: how far apart the outputs are."""
    a, b = micro.records
    mine, theirs = (each.batch_fields() + each.input_fields() for each in (a, b))
    alike = micro.same_calls and _indices(a) == _indices(b) and len(mine) == len(theirs)
    pairs = zip(mine, theirs, strict=False)
    if not (alike and all(x.layout == y.layout and (x.digest == y.digest or "float" in x.layout) for x, y in pairs)):
        return None
    # Only the loss shows how far other targets are apart. With the same ones, its gap is the loss's own.
    unseen = {field.digest for field in a.batch_fields()} - {field.digest for field in (*theirs, *a.input_fields())}
    by_loss = relative([a.loss.value], [b.loss.value]) if unseen or a.loss.target != b.loss.target else 0.0
    return max(relative(a.sketch, b.sketch), by_loss)


def _only_rounded(micro: MicroPair) -> bool:
    tolerance = micro.context.comparator.for_inputs(micro.context.update)
    if not tolerance or (distance := _drift(micro)) is None or distance > (tolerance.rtol or 0):
        return False
    micro.context.leave(ROUNDED_INPUTS)
    return True


def had_rounded_inputs(outcome: Outcome) -> bool:
    return any(each.what == ROUNDED_INPUTS for each in outcome.events(NotCovered))


def _fields(micro: MicroPair) -> tuple[list[Field], list[Field]]:
    """What can be compared: the loaders' batches, or else what the models and the losses are given."""
    if bool(micro.a.batches) != bool(micro.b.batches):
        return micro.a.input_fields(), micro.b.input_fields()

    def fields(record: Micro) -> list[Field]:
        target = [Field(_TARGET, "target[]", record.loss.target)] if record.loss.target else []
        return record.batch_fields() or record.input_fields() + target

    return fields(micro.a), fields(micro.b)


def _odd(mine: list[Field], theirs: list[Field]) -> list[list[Field]]:
    """Each side's fields that the other lacks."""
    return [[field for field in x if not contents([field]) <= contents(y)] for x, y in ((mine, theirs), (theirs, mine))]


def _label(name: str) -> str:
    return name if name in (_TARGET, OTHER_FIELDS) else f"field {name}"


def _odd_rows(mine: list[Field], theirs: list[Field]) -> tuple[str | None, list[Row]]:
    """The first field that the other side lacks, and rows for the first few."""
    odd = _odd(mine, theirs)
    rows: list[Row] = []
    for x, y in zip(odd[0][:4], odd[1], strict=False):
        shown = [f"{field.layout} {field.digest}" if x.layout == y.layout else field.layout for field in (x, y)]
        rows.append([_label(x.name), *shown])
    return odd[0][0].name if rows else None, rows


def _indices(record: Micro) -> list[str | None]:
    return [batch.indices for batch in record.batches]


def _indexed(micro: MicroPair) -> bool:
    return bool(micro.a.batches and micro.b.batches) and all(_indices(micro.a) + _indices(micro.b))


def _size(record: Micro) -> int:
    return sum(batch.examples for batch in record.batches) or (record.detail.rows if record.detail else 0)


def _other_size(micro: MicroPair, seen: Evidence) -> Evidence | None:
    sizes = _size(micro.a), _size(micro.b)
    if not all(sizes) or sizes[0] == sizes[1]:
        return None
    rows = [["examples in the batch", *sizes]]
    seen = found("data-order", "batch-size", micro=micro.number, side=seen.side, subject="batch size", rows=rows)
    first_is_short = sizes[0] < sizes[1]
    (short, full), (side, other) = micro.records[:: 1 if first_is_short else -1], micro.pair.ordered(first_is_short)
    if micro.context.format_1 or not all(each.batches and each.batches[0].key for each in micro.records):
        return seen
    usual = next(micro.context.runs[not first_is_short].updates_of(side.number)).micro[:1]
    dropped, of = full.batches[0].key.endswith("-0"), short.batches[0].of
    if [_size(each) for each in usual] != [max(sizes)] or not of or not (dropped or of == full.batches[0].of):
        return seen
    return seen.but(pattern="short-batch", size=min(sizes), other=other.who, dropped=dropped, side=side.who)


def _opened_first_epoch(run: Run, rank: Rank, record: Micro) -> bool:
    openers = next(run.updates_of(rank.number)).micro[:1]
    return rank.updates > 1 and any(first.batches and _indices(first) == _indices(record) for first in openers)


def _other_order(micro: MicroPair, rows: list[Row], by_indices: bool) -> Evidence:
    mine, theirs = map(_opened_first_epoch, micro.context.runs, micro.pair.sides, micro.records)
    side = micro.pair.a if mine and not theirs else micro.pair.b
    seen = found("data-order", "order", micro=micro.number, side=side.who, rows=rows)
    return seen.but(by_indices=by_indices, stale=mine != theirs)


def _shown(record: Micro) -> str:
    """The sampler's indices, or their digest where only the summary is kept."""
    indices = [str(index) for batch in record.batches for index in batch.sampled()]
    if len(indices) > 8:
        indices[8:] = ["..."]
    return ", ".join(indices) or str(record.batches[0].indices)


def _other_indices(micro: MicroPair, seen: Evidence) -> Evidence | None:
    a, b = micro.records
    same_examples = a.example_digests() and a.example_digests() == b.example_digests()
    if not _indexed(micro) or _indices(a) == _indices(b) or same_examples:
        return None
    rows: list[Row] = [["example indices", _shown(a), _shown(b)]]
    if a.batches[0].of != b.batches[0].of:
        rows.append(["examples in the data set", a.batches[0].of, b.batches[0].of])
    return _other_order(micro, rows, by_indices=True)


def _comes_up(examples: list[int], others: list[int], run: Run) -> bool:
    """Whether those that are not at the same place among `others` are somewhere in that run."""
    moved = {digest for place, digest in enumerate(examples) if others[place : place + 1] != [digest]}
    records = (record for rank in run.ranks for update in run.updates_of(rank) for record in update.micro)
    again = moved.intersection(digest for record in records for digest in record.example_digests())
    return bool(again) and len(again) >= len(moved) / 4


def _found_elsewhere(micro: MicroPair, seen: Evidence) -> Evidence | None:
    """Each run's examples come up at another place in the other. One way round, an earlier epoch would do."""
    mine, theirs, (a, b) = micro.a.example_digests(), micro.b.example_digests(), micro.context.runs
    if not (mine and theirs and _comes_up(mine, theirs, b) and _comes_up(theirs, mine, a)):
        return None
    return _other_order(micro, [*seen.rows], by_indices=False)


def _ignored(record: Micro, name: str | None) -> int | None:
    details = (batch.detail for batch in record.batches if name in [field.name for field in batch.fields])
    return next((detail.ignored.get(name or "", 0) for detail in details if detail), None)


def _spreads(micro: MicroPair) -> list[Row]:
    """Of the first field that differs, where a pass begins."""
    odd = _odd(*_fields(micro))
    details = (record.batches[0].detail if record.batches else None for record in micro.records)
    x, y = (each.spreads.get(own[0].name) if each and own else None for each, own in zip(details, odd, strict=True))
    if not (x and y) or x == y:
        return []
    return [[f"{what} of {odd[0][0].name}", *both] for what, *both in zip(("mean", "deviation"), x, y, strict=True)]


def _other_content(micro: MicroPair, seen: Evidence) -> Evidence | None:
    mine, theirs = _fields(micro)
    partly_same, name = bool(contents(mine) & contents(theirs)), _odd_rows(mine, theirs)[0]
    if not (_indexed(micro) or (partly_same and not seen.facts["other_draws"])):
        return None
    x, y = (_ignored(record, name) for record in micro.records)
    masked = x is not None and y is not None and x != y and not micro.context.format_1
    rows = [[f"values of -100 in {name}", x, y], *seen.rows] if masked else [*seen.rows, *_spreads(micro)]
    seen = seen.but(cause="data-content", pattern="field", side=None, subject=name, same_indices=_indexed(micro))
    return seen.but(
        label=name and _label(name), rows=rows, alternatives=[] if partly_same or masked else ["data-order"]
    )


@explained_by(_other_size, _other_indices, _found_elsewhere, _other_content)
def batch(micro: MicroPair) -> Evidence | None:
    a, b = micro.records
    if not micro.both_called:
        return None
    if not micro.suspect and not agree(a.batch_fields(), b.batch_fields()):
        micro.context.note("batches", "The loaders' batches differ in fields that changed no number.")
    if not micro.suspect or not _differs(micro) or _only_rounded(micro):
        return None
    drawn = not (a.batches and b.batches) and bool(other_states(a.drawn, b.drawn))
    return found(
        "data-order",
        "inputs",
        micro=micro.number,
        other_draws=drawn,
        side=micro.pair.b.who,
        rows=_odd_rows(*_fields(micro))[1],
        alternatives=["data-content", "rng"] if drawn else ["data-content"],
        distance=micro.context.by_the_setup(_drift(micro)),
        focus=Focus.FORWARD,
    )


def model_inputs(micro: MicroPair) -> Evidence | None:
    """The loaders agree, and the model is still given something else."""
    if not (micro.suspect and micro.same_calls):
        return None
    mine, theirs = micro.a.input_fields(), micro.b.input_fields()
    name, rows = _odd_rows(mine, theirs)
    seen = found("data-content", "changed-in-the-step", micro=micro.number, focus=Focus.FORWARD)
    if rows and micro.inputs_differ_first and not _only_rounded(micro):
        return seen.but(subject=name, rows=rows, distance=micro.context.by_the_setup(_drift(micro)))
    if micro.outputs == "differ" and len(mine) != len(theirs) and not micro.a.lasts:
        names = [", ".join(field.name for field in fields) for fields in (mine, theirs)]
        extra = " and ".join(field.name for odd in _odd(mine, theirs) for field in odd)
        return seen.but(subject=extra or None, rows=[["inputs", *names]], alternatives=["forward"])
    return None


def other_bits(a: Micro, b: Micro) -> bool:
    if a.batch_fields():
        return not agree(a.batch_fields(), b.batch_fields())
    return not agree(a.input_fields(), b.input_fields())
