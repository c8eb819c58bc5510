"""What the runs evaluate between updates, or predict where they do not train."""

import math
from collections import Counter
from collections.abc import Iterable

from parity.compare.comparators import Scoring, Unmatched
from parity.compare.context import Context
from parity.compare.evidence import Evidence, Focus, Row, explained_by, found
from parity.compare.pairs import Pair
from parity.compare.runs import Rank, Run
from parity.compare.sketches import LAST_BITS, relative
from parity.compare.stages.batches import had_rounded_inputs
from parity.compare.stages.predictions import Totals, predictions
from parity.compare.stages.preparation import first_unlike
from parity.compare.stages.weights import other_start
from parity.trace.format import MASK, Summary
from parity.trace.reader import Trace
from parity.trace.schema import Batch, Evaluation

FORWARD_CAUSES = ("data-content", "train-mode", "precision", "rng", "forward")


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


def _other_outputs(a: Totals, b: Totals, context: Context) -> Evidence | None:
    """Where the sums of the outputs differ."""
    rows: list[Row] = [["examples evaluated", a.count, b.count]]
    if a.in_train_mode != b.in_train_mode:
        return found("evaluation", "train-mode", side=context.sides[b.in_train_mode], subject="mode", rows=rows)
    if a.autocast != b.autocast:
        return found(
            "evaluation",
            "setting",
            what="In evaluation, autocast",
            subject="autocast",
            rows=[["autocast", a.autocast, b.autocast]],
        )
    seen, compared = (None, 0) if context.format_1 else predictions(a, b, context)
    same_batches = a.call_sum == b.call_sum
    # These projections depend on how examples fall to batches, and the norm does not.
    mine, theirs = (a.sketch, b.sketch) if same_batches else (a.sketch[:1], b.sketch[:1])
    masked = compared and context.tolerance and not math.isfinite(mine[0]) and not math.isfinite(theirs[0])
    if seen is None and (masked or context.close(mine, theirs)):
        if not compared:
            context.leave("the order of the evaluation's outputs, and small ones beside large ones")
        return None
    if seen and seen.distance is None:
        return seen
    return found(
        "evaluation",
        "outputs",
        same_batches=same_batches,
        side=context.sides[1],
        subject="outputs" if same_batches else "batches",
        rows=[*rows, ["forward passes", a.calls, b.calls], ["norm of the outputs", mine[0], theirs[0]]],
        distance=seen.distance if seen else relative(mine, theirs),
        focus=Focus.EVALUATION if same_batches else None,
    )


def _on_the_same_examples(a: Totals, b: Totals, context: Context) -> Evidence | None:
    context.outcome.covered.examples += a.count
    if not (a.examples and b.examples):
        text = "Evaluation uses no DataLoader, so labels that the model is not given were not compared."
        context.leave("the evaluation's labels, since it uses no DataLoader", note=text)
    if context.format_1 and a.calls and not (a.last and b.last):
        context.leave("the evaluation under vmap, which format 1 could not read")
        return None
    if not _same_outputs(a, b):
        return _other_outputs(a, b, context)
    if a.models != b.models:
        context.leave("the evaluation past the last layers with weights, since the scripts call other modules")
    return None if context.format_1 else predictions(a, b, context)[0]


def _may_be_rounded(a: Totals, b: Totals, context: Context) -> bool:
    """Widened, a sketch is too coarse to show rounding. Labels may then be rounded only where training's data was."""
    if context.widened_baseline:
        return a.inputs != b.inputs or had_rounded_inputs(context.outcome)
    return a.sketch != b.sketch


def _difference(context: Context) -> Evidence | None:
    first, second = context.runs
    if not first.evaluations and not second.evaluations:
        return None
    a, b = Totals(first.evaluations), Totals(second.evaluations)
    seen = found("evaluation", "examples", side=second.who, rows=[["examples evaluated", a.count, b.count]])
    if not first.evaluations or not second.evaluations:
        # If only one side drops an epoch's short last batch, it evaluates early. The batch is then the cause.
        evaluates = first.who if first.evaluations else second.who
        return seen.but(pattern="alone", evaluates=evaluates, gives_way_to=("batch-size", "short-batch"))
    if _other_examples(a, b) and (not context.format_1 or (a.last and b.last)):
        rounded = context.comparator.for_inputs(context.update) and a.count == b.count
        if not (rounded and _may_be_rounded(a, b, context) and context.close(a.sketch, b.sketch)):
            return seen.but(subject="examples")
        context.leave("the evaluation's inputs and labels, whose bits differ: only the outputs vouch for them")
    return _on_the_same_examples(a, b, context)


def _trained_and_copies(rank: Rank) -> tuple[list[Summary], dict[int, Summary]]:
    """The final values of the trained tensors, and of the others if they can be a copy of those."""
    final, tensors = rank.final_values(), rank.tensors
    trained = {number: final[number] for number in sorted(rank.trained) if number in final}
    models = {tensors[number].model for number in trained}
    copies = {n: each for n, each in final.items() if tensors[n].kind == "parameter" and tensors[n].model not in models}
    layouts = [Counter(tensors[number].layout for number in numbers) for numbers in (trained, copies)]
    moved = copies.keys() - rank.unchanged() or any(tensors[number].seen for number in copies)
    return list(trained.values()), copies if layouts[0] <= layouts[1] and moved else {}


def _by_an_average(context: Context, seen: Evidence) -> Evidence | None:
    """A copy of the trained weights differs, as a moving average's may."""
    if seen.focus is not Focus.EVALUATION or context.format_1:
        return None
    a, b = (Run(run.trace).read_to_the_end().first for run in context.runs)
    if not (a and b):
        return None
    (trained, mine), (other, theirs) = _trained_and_copies(a), _trained_and_copies(b)
    digests = {digest for digest, _ in theirs.values()}
    odd = [a.tensors[number].name for number, (digest, _) in mine.items() if digest not in digests]
    if sorted(trained) != sorted(other) or len(mine) != len(theirs) or not odd:
        return None
    seen = seen.but(cause="weight-average", pattern="evaluated", subject=odd[0])
    return seen.but(alternatives=["evaluation"], focus=Focus.WEIGHTS)


evaluation = explained_by(_by_an_average)(_difference)


def replayed_evaluation(context: Context) -> Evidence | None:
    assert context.plan
    if context.epochs_parted:
        context.leave_replaced("evaluation and the run's length, since the epochs have other lengths")
        return None
    records = context.runs[1].evaluations
    unlike = first_unlike(listed_batches(records))
    if unlike and records[0].update not in context.plan.same_examples and "data-content" not in context.causes:
        return found("evaluation", "examples", rows=unlike.rows)
    if not (seen := _difference(context)):
        return None
    if seen.subject == "batches" and (seen.distance or 0) < LAST_BITS:
        context.leave_replaced("the last bits of the evaluation's outputs, since the runs batch it differently")
        return None
    if seen.subject in ("outputs", "batches"):  # One fault, if a copy is evaluated. A rerun finds this one's line.
        seen = seen.but(displaces=lambda known: (known.cause, known.pattern) == ("weight-average", "copies"))
    explained = (context.edited_apart and context.causes) or context.causes.intersection(FORWARD_CAUSES)
    if explained and context.spreading:
        context.unjudged["evaluation"] = None
    return seen if not explained or seen.pattern in ("alone", "train-mode") else None


def evaluates_alike(first: Trace, again: Trace) -> bool:
    """Whether two starts of one script evaluate the same inputs."""

    def inputs(trace: Trace) -> Counter[int]:
        sums: Counter[int] = Counter()
        for each in (each for part in trace.ranks.values() for each in part if isinstance(each, Evaluation)):
            sums[each.update] = (
                sums[each.update] + int(each.example_sum if each.examples else each.call_sum, 16)
            ) & MASK
        return sums

    mine, theirs = inputs(first), inputs(again)
    return all(theirs.get(update, digest) == digest for update, digest in mine.items())


def _other_vectors(outputs: list[Unmatched], a: Totals, b: Totals, context: Context) -> Evidence | None:
    """Padding depends on the batches, and so does a similarity matrix. With other batches, one output may vouch."""
    same_calls = a.call_sum == b.call_sum and a.models == b.models
    counts = [each.counts if same_calls else each.beyond_padding for each in outputs]
    # Where ranks hold other parts of a model, they have outputs that the whole has not.
    judge = max if a.models == b.models else min
    odd, output = (max if same_calls else min)(zip(counts, outputs, strict=True), key=lambda each: judge(each[0]))
    if not judge(odd):
        if any(odd):
            context.leave("the evaluation's outputs that only one side has, since the scripts call other modules")
        return None
    rows: list[Row] = [
        ["examples evaluated", a.count, b.count],
        ["outputs sampled", *output.of],
        ["of those, only on this side", *odd],
    ]
    same_inputs = bool(a.inputs & b.inputs or (a.examples and a.example_sum == b.example_sum))
    return found(
        "evaluation", "vectors", same_inputs=same_inputs, side=context.sides[1], rows=rows, focus=Focus.EVALUATION
    )


def whole_evaluation(context: Context) -> Evidence | None:
    """Of widened runs, on any layouts."""
    first, second = (run.evaluations for run in context.runs)
    if not (first and second):
        if first or second:
            context.leave(f"the evaluations that only {context.sides[not first]} makes", one_sided=True)
        return None
    assert context.plan and isinstance(context.comparator, Scoring)
    a, b, scored = Totals(first), Totals(second), context.comparator.evaluations.get(first[0].update)
    if a.in_train_mode != b.in_train_mode:
        return _other_outputs(a, b, context)
    if scored and bool(scored.dropout[0]) != bool(scored.dropout[1]):
        side, line = context.sides[bool(scored.dropout[1])], scored.dropout[0] or scored.dropout[1]
        return found("evaluation", "dropout", side=side, subject="dropout", line=isinstance(line, str) and line)
    if not (scored and scored.outputs):
        context.leave("the evaluation, whose outputs have other shapes")
        return None
    seen = _other_vectors(scored.outputs, a, b, context)
    if not seen and a.examples and (a.examples, a.example_sum, a.models) == (b.examples, b.example_sum, b.models):
        seen = predictions(a, b, context)[0]
    elif not seen and a.examples == b.examples and a.inputs and a.inputs == b.inputs and _other_examples(a, b):
        seen = found(
            "evaluation",
            "examples",
            side=context.sides[1],
            subject="examples",
            rows=[["examples evaluated", a.count, b.count]],
        )
    elif not seen:
        why = "the runs batch it differently" if a.examples and b.examples else "it uses no DataLoader"
        context.leave(f"the evaluation's labels, and which output goes with which example, since {why}")
    if seen and (scored.drew or context.plan.random_evaluation):
        context.leave("the evaluation and the metrics, since it draws random numbers")
        context.plan.random_evaluation = True
        return None
    context.outcome.covered.examples += a.count
    return seen


def _by_the_weights(pair: Pair, seen: Evidence) -> Evidence | None:
    if seen.subject not in ("outputs", "batches"):
        return None
    outputs = found("forward", "outputs", same_shapes=True, micro=None, rows=seen.rows, distance=seen.distance)
    return other_start(pair, seen=0) or (outputs if seen.facts["same_batches"] else None)


@explained_by(_by_the_weights)
def inference(pair: Pair) -> Evidence | None:
    """Of scripts that only predict, the outputs decide, and the weights explain."""
    context = pair.context
    return _difference(context) if not context.update and pair.a is context.runs[0].first else None


def _if_alike(mine: list[Evaluation], theirs: list[Evaluation], what: str, context: Context) -> Evidence | None:
    """For calls that one script may make and the other not, or at no fixed moment."""
    if not (mine or theirs):
        return None
    a, b = Totals(mine), Totals(theirs)
    alike = mine and theirs and a.call_sum == b.call_sum and a.models == b.models and a.in_train_mode == b.in_train_mode
    if not alike or context.plan or context.format_1:
        context.leave(what)
        return None
    if not (first := _on_the_same_examples(a, b, context)):
        return None
    seen = found("evaluation", "out-of-turn", what=what, first=first, rows=first.rows, distance=first.distance)
    return seen.but(after_training=True)


def before_training(context: Context) -> Evidence | None:
    """Lightning's sanity check is such an evaluation, and no difference."""
    a, b = context.runs
    if context.resume_point and b.early_evaluations:
        context.leave(f"the evaluation that {b.who} makes as it resumes")
    if context.resume_point or not context.update:
        return None
    return _if_alike(a.early_evaluations, b.early_evaluations, "the evaluation before the first update", context)


def on_other_threads(context: Context) -> Evidence | None:
    mine, theirs = ([end.aside for end in run.ends if end.aside] for run in context.runs)
    return _if_alike(mine, theirs, "the calls on other threads", context)
