"""What the runs evaluate between updates, summed over ranks."""

import math
from collections.abc import Iterable

from parity.compare.closeness import LAST_BITS, apart, relative
from parity.compare.context import Context
from parity.compare.evidence import Evidence, Focus, Row, Who
from parity.compare.pairing.totals import Totals
from parity.compare.stages.averages import other_average
from parity.compare.stages.data import OtherBatchSize, ShortBatch
from parity.compare.stages.predictions import Misplaced, predictions
from parity.compare.stages.preparation import first_unlike
from parity.trace.schema import Batch, Evaluation

FORWARD_CAUSES = ("data-content", "train-mode", "precision", "rng", "forward")


class EvaluatesAlone(Evidence):
    cause = "evaluation"
    # If only one side drops an epoch's short last batch, it evaluates early. The batch is the cause.
    gives_way_to = (OtherBatchSize, ShortBatch)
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


class OutOfTurn(Evidence):
    cause = "evaluation"
    what: str
    found: Evidence

    def sentence(self, a: Who, b: Who) -> str:
        return f"The difference lies in {self.what}. {self.found.sentence(a, b)}"


def listed_batches(records: Iterable[Evaluation | None]) -> list[Batch]:
    return [batch for record in records if record and record.detail for batch in record.detail.batches]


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
        called = a.models | b.models
        if a.last and a.last_by_parts(called) == b.last_by_parts(called):
            return True
        return any(x.last and x.last <= y.last | y.outputs for x, y in ((a, b), (b, a)))
    mine, theirs = a.outputs, b.outputs
    if a.call_sum == b.call_sum:  # A batch's mean loss depends on which examples share the batch.
        mine, theirs = mine | a.scalars, theirs | b.scalars
    return a.last == b.last and (mine <= theirs or theirs <= mine)


def _other_outputs(a: Totals, b: Totals, context: Context, rows: list[Row]) -> Evidence | None:
    """Where the sums of the outputs differ."""
    first, second = context.runs
    if a.in_train_mode != b.in_train_mode:
        return EvaluatesInTrainMode(side=first.who if a.in_train_mode else second.who, subject="mode", rows=rows)
    if a.autocast != b.autocast:
        return OtherAutocast(subject="autocast", rows=[["autocast", a.autocast, b.autocast]])
    found, compared = predictions(a, b, context) if context.both_current else (None, 0)
    same_batches = a.call_sum == b.call_sum
    # These projections depend on how examples fall to batches, and the norm does not.
    mine, theirs = (a.sketch, b.sketch) if same_batches else (a.sketch[:1], b.sketch[:1])
    masked = compared and context.closeness and not math.isfinite(mine[0]) and not math.isfinite(theirs[0])
    if found is None and (masked or context.close(mine, theirs)):
        if not compared:
            context.leave("the order of the evaluation's outputs, and small ones beside large ones")
        return None
    if isinstance(found, Misplaced) or (found and found.distance is None):
        return found
    rows += [["forward passes", a.calls, b.calls], ["norm of the outputs", mine[0], theirs[0]]]
    distance = found.distance if found else relative(mine, theirs)
    subject = "outputs" if same_batches else "batches"
    focus = Focus.EVALUATION if same_batches else None
    return OtherPredictions(same_batches, side=second.who, subject=subject, rows=rows, distance=distance, focus=focus)


def _on_the_same_examples(a: Totals, b: Totals, context: Context) -> Evidence | None:
    context.covered.examples += a.count
    if not (a.examples and b.examples):
        text = "Evaluation uses no DataLoader, so labels that the model is not given were not compared."
        context.leave("the evaluation's labels, since it uses no DataLoader", note=text)
    if not context.both_current and a.calls and not (a.last and b.last):
        context.leave("the evaluation under vmap, which format 1 could not read")
        return None
    if not _same_outputs(a, b):
        return _other_outputs(a, b, context, [["examples evaluated", a.count, b.count]])
    if a.models != b.models:
        context.leave("the evaluation past the last layers with weights, since the scripts call other modules")
    return predictions(a, b, context)[0] if context.both_current else None


def difference(context: Context) -> Evidence | None:
    first, second = context.runs
    if not first.evaluations and not second.evaluations:
        return None
    a, b = Totals(first.evaluations), Totals(second.evaluations)
    rows: list[Row] = [["examples evaluated", a.count, b.count]]
    if not first.evaluations or not second.evaluations:
        return EvaluatesAlone(first.who if first.evaluations else second.who, side=second.who, rows=rows)
    if _other_examples(a, b) and (context.both_current or (a.last and b.last)):
        # Other hardware may round the inputs otherwise, and then the outputs are close.
        if not (context.envelope and a.count == b.count and a.sketch != b.sketch and context.close(a.sketch, b.sketch)):
            return OtherExamples(a.count == b.count, side=second.who, subject="examples", rows=rows)
        context.leave("the evaluation's inputs and labels, whose bits differ: only the outputs vouch for them")
    return _on_the_same_examples(a, b, context)


def evaluation(context: Context) -> Evidence | None:
    alignment = context.alignment
    if alignment is None:
        found = difference(context)
        numbers = isinstance(found, OtherPredictions) and found.same_batches and context.both_current
        return (found and numbers and other_average(context, found)) or found
    if context.epochs_parted:
        alignment.leave("evaluation and the run's length, since the epochs have other lengths")
        return None
    records = context.runs[1].evaluations
    unlike = first_unlike(listed_batches(records))
    if unlike and records[0].update not in alignment.same_examples and "data-content" not in context.causes:
        return EvaluationPrepared(unlike[0], rows=[unlike[1]])
    found = difference(context)
    if isinstance(found, OtherPredictions) and not found.same_batches and (found.distance or 0) < LAST_BITS:
        alignment.leave("the last bits of the evaluation's outputs, since the runs batch it differently")
        return None
    explained = (context.edited_apart and context.causes) or context.causes.intersection(FORWARD_CAUSES)
    if found and explained and context.spreading:
        context.unjudged["evaluation"] = None
    return found if not explained or isinstance(found, EvaluatesAlone | EvaluatesInTrainMode) else None


def _if_alike(mine: list[Evaluation], theirs: list[Evaluation], what: str, context: Context) -> Evidence | None:
    """For calls that one script may make and the other not, or at no fixed moment."""
    if not (mine or theirs):
        return None
    a, b = Totals(mine), Totals(theirs)
    alike = mine and theirs and a.call_sum == b.call_sum and a.models == b.models and a.in_train_mode == b.in_train_mode
    if not alike or context.alignment or not context.both_current:
        context.leave(what)
        return None
    found = _on_the_same_examples(a, b, context)
    return found and OutOfTurn(what, found, rows=found.rows, distance=found.distance, after_training=True)


def before_training(context: Context) -> Evidence | None:
    """Lightning's sanity check is such an evaluation, and no difference."""
    a, b = context.runs
    if context.join and b.early_evaluations:
        context.leave(f"the evaluation that {b.who} makes as it resumes")
    if context.join or not context.update:
        return None
    return _if_alike(a.early_evaluations, b.early_evaluations, "the evaluation before the first update", context)


def on_other_threads(context: Context) -> Evidence | None:
    mine, theirs = ([end.aside for end in run.ends if end.aside] for run in context.runs)
    return _if_alike(mine, theirs, "the calls on other threads", context)
