"""The batch: other examples, or the same ones prepared differently."""

from typing import Literal

from parity.compare.closeness import relative
from parity.compare.evidence import Evidence, Focus, Row, Who, in_micro_batch
from parity.compare.pairing.micro import MicroPair, agree, contents, other_states
from parity.compare.runs import Rank, Run
from parity.trace.schema import Field, Micro


class OtherBatchSize(Evidence):
    cause = "data-order"
    micro: int | None

    def sentence(self, a: Who, b: Who) -> str:
        return f"The batches{in_micro_batch(self.micro)} have other sizes."


class ShortBatch(Evidence):
    cause = "data-order"
    size: int
    other: Who
    dropped: bool

    def sentence(self, a: Who, b: Who) -> str:
        what = "drops it, and begins the next" if self.dropped else "fills it up"
        return f"{self.side} ends an epoch on a short batch of {self.size}. {self.other} {what}."


class OtherOrder(Evidence):
    cause = "data-order"
    micro: int | None
    by: Literal["indices", "content"]
    stale: bool
    """Whether `side` opens this epoch as it opened its first."""

    def sentence(self, a: Who, b: Who) -> str:
        if self.by == "indices":
            text = f"The samplers choose other examples for this rank{in_micro_batch(self.micro)}."
        else:
            text = f"Both runs have these examples, but not at the same place{in_micro_batch(self.micro)}."
        if self.stale:
            text += f" {self.side} starts this epoch with the batch that started its first: it does not reshuffle."
        return text


class OtherContent(Evidence):
    cause = "data-content"
    micro: int | None
    same_indices: bool
    some_fields_agree: bool

    def sentence(self, a: Who, b: Who) -> str:
        how = "have the same indices" if self.same_indices else "agree in some fields"
        what = f"field {self.subject}" if self.subject else "their content"
        text = f"The examples{in_micro_batch(self.micro)} {how}, but {what} differs."
        if not self.some_fields_agree:
            text += " No field agrees, so the data sets may also hold other examples."
        return text


class OtherMasking(Evidence):
    cause = "data-content"

    def sentence(self, a: Who, b: Who) -> str:
        _, mine, theirs = self.rows[0]
        more = f"{a if mine > theirs else b} has {abs(mine - theirs):,} more"
        return f"Field {self.subject} differs: {more} of -100, the label that a loss leaves out."


class OtherInputs(Evidence):
    cause = "data-order"
    micro: int | None
    other_draws: bool

    def sentence(self, a: Who, b: Who) -> str:
        text = (
            f"The inputs differ{in_micro_batch(self.micro)}, and there are no sampler indices to say why: "
            "they are other examples, or the same ones prepared differently."
        )
        if self.other_draws:
            text += " Both runs draw random numbers just before, from other states."
        return text


class ChangedInTheStep(Evidence):
    cause = "data-content"
    micro: int | None

    def sentence(self, a: Who, b: Who) -> str:
        which = in_micro_batch(self.micro)
        return f"The loaders agree, but the model's input {self.subject} differs{which}: the step changes it."


class ExtraInput(Evidence):
    cause = "data-content"
    micro: int | None

    def sentence(self, a: Who, b: Who) -> str:
        which = in_micro_batch(self.micro)
        return f"One side gives the model an input that the other does not, and the outputs differ{which}."


def _differs(micro: MicroPair) -> bool:
    a, b = micro.records
    both_have_targets = bool(a.loss.target and b.loss.target)
    other_targets = both_have_targets and a.loss.target != b.loss.target
    if not (a.batches and b.batches):
        return other_targets or (micro.inputs_differ_first and (micro.same_calls or micro.outputs != "same"))
    # A field is accounted for if the other side has it, from its loader or after preparing it in the step.
    loose = [contents(x.batch_fields()) - contents(y.batch_fields() + y.input_fields()) for x, y in ((a, b), (b, a))]
    if not all(loose):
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


def _drift_by_the_setup(micro: MicroPair) -> float | None:
    drift = _drift(micro)
    return None if drift is None else micro.context.by_the_setup(drift)


def _only_rounded(micro: MicroPair) -> bool:
    context = micro.context
    if not context.envelope:
        return False
    distance = _drift(micro)
    if distance is None or distance > (context.envelope.at(context.update).rtol or 0):
        return False
    context.leave("the bits of real-valued inputs, for which only the outputs vouch")
    return True


def _fields(record: Micro) -> list[Field]:
    target = [Field("the loss's target", "target[]", record.loss.target)] if record.loss.target else []
    return record.batch_fields() or record.input_fields() + target


def _indices(record: Micro) -> list[str | None]:
    return [batch.indices for batch in record.batches]


def _shown(record: Micro) -> str:
    """The sampler's indices, or their digest where only the summary is kept."""
    indices = [str(index) for batch in record.batches for index in batch.sampled()]
    if len(indices) > 8:
        indices[8:] = ["..."]
    return ", ".join(indices) or str(record.batches[0].indices)


def _opened_first_epoch(run: Run, rank: Rank, record: Micro) -> bool:
    openers = next(run.updates_of(rank.number)).micro[:1]
    return rank.updates > 1 and any(first.batches and _indices(first) == _indices(record) for first in openers)


def _other_order(micro: MicroPair, by: Literal["indices", "content"], rows: list[Row]) -> Evidence:
    pair = micro.pair
    mine, theirs = map(_opened_first_epoch, micro.context.runs, pair.sides, micro.records)
    side = pair.a if mine and not theirs else pair.b
    return OtherOrder(micro.number, by, stale=mine != theirs, side=side.who, rows=rows)


def _found_elsewhere(micro: MicroPair) -> bool:
    """Whether the examples that only the first run has here come up at another place in the second."""
    mine, theirs, run = micro.a.example_digests(), micro.b.example_digests(), micro.context.runs[1]
    if not mine or not theirs:
        return False
    moved = {digest for place, digest in enumerate(mine) if theirs[place : place + 1] != [digest]}
    records = (record for rank in run.ranks for update in run.updates_of(rank) for record in update.micro)
    found = moved.intersection(digest for record in records for digest in record.example_digests())
    return bool(found) and len(found) >= len(moved) / 4


def _odd_fields(mine: list[Field], theirs: list[Field]) -> tuple[str | None, list[Row]]:
    """The first field that the other side lacks, and rows for the first few."""
    odd = [[field for field in x if not contents([field]) <= contents(y)] for x, y in ((mine, theirs), (theirs, mine))]
    rows: list[Row] = []
    for x, y in zip(odd[0][:4], odd[1], strict=False):
        shown = [f"{field.layout} {field.digest}" if x.layout == y.layout else field.layout for field in (x, y)]
        rows.append([f"field {x.name}", *shown])
    return odd[0][0].name if rows else None, rows


def _size(record: Micro) -> int:
    return sum(batch.examples for batch in record.batches) or (record.detail.rows if record.detail else 0)


def _short_batch(micro: MicroPair, row: Row) -> Evidence | None:
    first_is_short = _size(micro.a) < _size(micro.b)
    (short, full), (side, other) = micro.records[:: 1 if first_is_short else -1], micro.pair.ordered(first_is_short)
    if not (
        micro.context.both_current and short.batches and full.batches and short.batches[0].key and full.batches[0].key
    ):
        return None
    usual = next(micro.context.runs[not first_is_short].updates_of(side.number)).micro[:1]
    if [_size(each) for each in usual] != [_size(full)] or not short.batches[0].of:
        return None
    dropped = full.batches[0].key.endswith("-0")
    if not dropped and short.batches[0].of != full.batches[0].of:
        return None
    return ShortBatch(_size(short), other.who, dropped, side=side.who, subject="batch size", rows=[row])


def _ignored(record: Micro, name: str | None) -> int | None:
    details = (batch.detail for batch in record.batches if name in [field.name for field in batch.fields])
    return next((detail.ignored.get(name or "", 0) for detail in details if detail), None)


def _spreads(a: Micro, b: Micro, mine: list[Field], theirs: list[Field]) -> list[Row]:
    """Of the first field that differs, where a pass begins."""
    odd = [
        [each.name for each in x if not contents([each]) <= contents(y)] for x, y in ((mine, theirs), (theirs, mine))
    ]
    details = (record.batches[0].detail if record.batches else None for record in (a, b))
    x, y = (
        detail.spreads.get(names[0]) if detail and names else None for detail, names in zip(details, odd, strict=True)
    )
    if not (x and y) or x == y:
        return []
    return [[f"{what} of {odd[0][0]}", *both] for what, *both in zip(("mean", "deviation"), x, y, strict=True)]


def batch(micro: MicroPair) -> Evidence | None:
    a, b = micro.records
    if not micro.both_called:
        return None
    if not micro.suspect and not agree(a.batch_fields(), b.batch_fields()):
        micro.context.note("batches", "The loaders' batches differ in fields that changed no number.")
    if not micro.suspect or not _differs(micro) or _only_rounded(micro):
        return None
    if _size(a) and _size(b) and _size(a) != _size(b):
        row = ["examples in the batch", _size(a), _size(b)]
        return _short_batch(micro, row) or OtherBatchSize(
            micro.number, side=micro.pair.b.who, subject="batch size", rows=[row]
        )
    both_load = bool(a.batches and b.batches)
    indexed = both_load and all(_indices(a) + _indices(b))
    same_examples = a.example_digests() and a.example_digests() == b.example_digests()
    if indexed and _indices(a) != _indices(b) and not same_examples:
        rows: list[Row] = [["example indices", _shown(a), _shown(b)]]
        if a.batches[0].of != b.batches[0].of:
            rows.append(["examples in the data set", a.batches[0].of, b.batches[0].of])
        return _other_order(micro, "indices", rows)
    if bool(a.batches) == bool(b.batches):
        mine, theirs = _fields(a), _fields(b)
    else:
        mine, theirs = a.input_fields(), b.input_fields()
    name, rows = _odd_fields(mine, theirs)
    if _found_elsewhere(micro):
        return _other_order(micro, "content", rows)
    partly_same = bool(contents(mine) & contents(theirs))
    drawn = not both_load and bool(other_states(a.drawn, b.drawn))
    distance = _drift_by_the_setup(micro)
    if indexed or (partly_same and not drawn):
        unsure, ignored = [] if partly_same else ["data-order"], (_ignored(a, name), _ignored(b, name))
        if micro.context.both_current and None not in ignored and ignored[0] != ignored[1]:
            return OtherMasking(subject=name, rows=[[f"values of -100 in {name}", *ignored], *rows])
        rows += _spreads(a, b, mine, theirs)
        return OtherContent(
            micro.number, indexed, partly_same, subject=name, rows=rows, alternatives=unsure, distance=distance
        )
    unsure = ["data-content", "rng"] if drawn else ["data-content"]
    return OtherInputs(micro.number, drawn, side=micro.pair.b.who, rows=rows, alternatives=unsure, distance=distance)


def model_inputs(micro: MicroPair) -> Evidence | None:
    """The loaders agree, and the model is still given something else."""
    if not (micro.suspect and micro.same_calls):
        return None
    mine, theirs = micro.a.input_fields(), micro.b.input_fields()
    name, rows = _odd_fields(mine, theirs)
    if rows and micro.inputs_differ_first and not _only_rounded(micro):
        distance = _drift_by_the_setup(micro)
        return ChangedInTheStep(micro.number, subject=name, rows=rows, distance=distance, focus=Focus.FORWARD)
    if micro.outputs == "differ" and len(mine) != len(theirs) and not micro.a.lasts:
        names = [", ".join(field.name for field in fields) for fields in (mine, theirs)]
        return ExtraInput(micro.number, rows=[["inputs", *names]], alternatives=["forward"], focus=Focus.FORWARD)
    return None


def other_bits(a: Micro, b: Micro) -> bool:
    if a.batch_fields():
        return not agree(a.batch_fields(), b.batch_fields())
    return not agree(a.input_fields(), b.input_fields())
