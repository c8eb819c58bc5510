"""What the runs evaluate between updates, summed over ranks."""

from collections import Counter
from collections.abc import Iterable

from parity.compare.closeness import LAST_BITS, apart, relative
from parity.compare.context import Context
from parity.compare.evidence import Evidence, Row, Who
from parity.compare.stages.data import OtherBatchSize
from parity.compare.stages.preparation import first_unlike
from parity.trace.format import MASK, total
from parity.trace.schema import Batch, Evaluation

FORWARD_CAUSES = ("data-content", "train-mode", "precision", "rng", "forward")


class EvaluatesAlone(Evidence):
    cause = "evaluation"
    # If only one side drops an epoch's short last batch, it evaluates early. The batch is the cause.
    gives_way_to = (OtherBatchSize,)
    evaluates: Who

    def sentence(self, a: Who, b: Who) -> str:
        return f"Only {self.evaluates} evaluates after this update."


class OtherExamples(Evidence):
    cause = "evaluation"
    same_count: bool

    def sentence(self, a: Who, b: Who) -> str:
        if self.same_count:
            return "After this update the runs evaluate other examples, or the same ones prepared differently."
        return "After this update the runs evaluate other numbers of examples."


class EvaluationPrepared(Evidence):
    cause = "evaluation"
    field: str

    def sentence(self, a: Who, b: Who) -> str:
        return f"The runs evaluate other examples, or prepare them differently: the field {self.field} differs."


class EvaluatesInTrainMode(Evidence):
    cause = "evaluation"

    def sentence(self, a: Who, b: Who) -> str:
        return f"{self.side} evaluates in train mode, with dropout or batch statistics on."


class OtherAutocast(Evidence):
    cause = "evaluation"

    def sentence(self, a: Who, b: Who) -> str:
        return "The runs evaluate under different autocast settings."


class OtherPredictions(Evidence):
    cause = "evaluation"
    same_batches: bool

    def sentence(self, a: Who, b: Who) -> str:
        text = f"On the same examples, the evaluation's outputs differ {apart(self.distance)}."
        if not self.same_batches:
            text += " The model is called on other batches or inputs, which alone can change last bits."
        return text


def _sum(digests: Iterable[str]) -> int:
    return sum(int(digest, 16) for digest in digests) & MASK


def _by_field(tables: Iterable[dict[str, str]]) -> set[int]:
    """Each field's digest over all ranks, whatever it is called."""
    sums: Counter[str] = Counter()
    for table in tables:
        sums.update({name: int(digest, 16) for name, digest in table.items()})
    return {value & MASK for value in sums.values()}


def listed_batches(records: Iterable[Evaluation | None]) -> list[Batch]:
    return [batch for record in records if record and record.detail for batch in record.detail.batches]


class Totals:
    def __init__(self, records: list[Evaluation]) -> None:
        self.calls = sum(record.calls for record in records)
        self.examples = sum(record.examples for record in records)
        self.count = self.examples or sum(record.rows for record in records)
        self.example_sum = _sum(record.example_sum for record in records)
        self.call_sum = _sum(record.call_sum for record in records)
        self.data = _by_field(record.data for record in records)
        self.inputs = _by_field(record.inputs for record in records)
        self.outputs = _by_field(record.outputs for record in records)
        self.scalars = _by_field(record.scalars for record in records)
        self.last = _by_field(record.last for record in records)
        self.models = {model for record in records for model in record.models}
        self.in_train_mode = any(record.modes.dropout_on or record.modes.norm_on for record in records)
        self.autocast = (records and records[0].autocast) or "off"
        self.sketch = total(record.sketch for record in records)


def _other_examples(a: Totals, b: Totals) -> bool:
    if not (a.examples and b.examples):
        return not a.inputs & b.inputs and not _same_outputs(a, b)
    if a.examples != b.examples:
        return True
    if a.example_sum == b.example_sum:
        return False
    # Fields that agree one by one, when examples do not, have been paired up differently.
    repaired = a.data == b.data and len(a.data) > 1
    return repaired or all(x.data - y.data - y.inputs for x, y in ((a, b), (b, a)))


def _same_outputs(a: Totals, b: Totals) -> bool:
    if a.models != b.models:
        return any(x.last and x.last <= y.last | y.outputs for x, y in ((a, b), (b, a)))
    mine, theirs = a.outputs, b.outputs
    if a.call_sum == b.call_sum:  # A batch's mean loss depends on which examples share the batch.
        mine, theirs = mine | a.scalars, theirs | b.scalars
    return a.last == b.last and (mine <= theirs or theirs <= mine)


def _difference(context: Context) -> Evidence | None:
    first, second = context.runs
    if not first.evaluations and not second.evaluations:
        return None
    a, b = Totals(first.evaluations), Totals(second.evaluations)
    rows: list[Row] = [["examples evaluated", a.count, b.count]]
    if not first.evaluations or not second.evaluations:
        return EvaluatesAlone(first.who if first.evaluations else second.who, side=second.who, rows=rows)
    if _other_examples(a, b):
        return OtherExamples(a.count == b.count, side=second.who, subject="examples", rows=rows)
    if not (a.examples and b.examples):
        text = "Evaluation uses no DataLoader, so labels that the model is not given were not compared."
        context.note("labels", text, left_out=True)
    if _same_outputs(a, b):
        return None
    if a.in_train_mode != b.in_train_mode:
        return EvaluatesInTrainMode(side=first.who if a.in_train_mode else second.who, subject="mode", rows=rows)
    if a.autocast != b.autocast:
        return OtherAutocast(subject="autocast", rows=[["autocast", a.autocast, b.autocast]])
    same_batches = a.call_sum == b.call_sum
    # Projections depend on how examples fall to batches, and the norm does not.
    mine, theirs = (a.sketch, b.sketch) if same_batches else (a.sketch[:1], b.sketch[:1])
    if context.close(mine, theirs):
        return None
    rows += [["forward passes", a.calls, b.calls], ["norm of the outputs", mine[0], theirs[0]]]
    subject = "outputs" if same_batches else "batches"
    return OtherPredictions(same_batches, side=second.who, subject=subject, rows=rows, distance=relative(mine, theirs))


def evaluation(context: Context) -> Evidence | None:
    alignment = context.alignment
    if alignment is None:
        return _difference(context)
    if context.epochs_parted:
        alignment.leave("evaluation and the run's length, since the epochs have other lengths")
        return None
    records = context.runs[1].evaluations
    unlike = first_unlike(listed_batches(records))
    if unlike and records[0].update not in alignment.same_examples and "data-content" not in context.causes:
        return EvaluationPrepared(unlike[0], rows=[unlike[1]])
    found = _difference(context)
    if isinstance(found, OtherPredictions) and not found.same_batches and (found.distance or 0) < LAST_BITS:
        alignment.leave("the last bits of the evaluation's outputs, since the runs batch it differently")
        return None
    explained = context.edited_apart or context.causes.intersection(FORWARD_CAUSES)
    return found if not explained or isinstance(found, EvaluatesAlone | EvaluatesInTrainMode) else None
