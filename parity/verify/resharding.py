"""A resume onto another layout: equivalence between the resumed run and the whole one from its checkpoint on."""

from dataclasses import replace

from parity.compare.comparison import Comparison
from parity.compare.depth import EveryCause
from parity.compare.engine import compare
from parity.compare.evidence import Found
from parity.compare.join import Join
from parity.compare.pairing.joining import find_join
from parity.compare.runs import Run
from parity.compare.stages.resuming.layouts import across_layouts
from parity.compare.stages.resuming.weights import NoSuchWeights, NotRestored
from parity.compare.stages.schedule import OtherRate
from parity.launch.sides import Side
from parity.report.result import Result
from parity.verify.answer import Answer
from parity.verify.duel import reference
from parity.verify.runner import Recorded, Runner


def _not_joined(whole: Recorded, resumed: Recorded, join: Join) -> Comparison:
    comparison = compare(whole.trace, resumed.trace)
    context, run = comparison.context, comparison.context.runs[1]
    context.findings, comparison.furthest = [], []
    if join.obstacle and not comparison.problems:
        comparison.doubts.append(run.tell(join.obstacle))
    elif not comparison.problems and run.first:
        loads = any(tensor.loaded for tensor in run.first.tensors)
        evidence = NoSuchWeights(join.update, ["its tensors"] if join.update else [], None, loads, side=run.who)
        context.findings = [Found(evidence, context.sides, join.update + 1, resumed=True)]
    return comparison


def _repeats(whole: Recorded, again: Recorded, join: Join) -> bool:
    """Whether the whole run has come to its checkpoint's very weights a second time."""
    first, second = Run(whole.trace, limit=join.update), Run(again.trace)
    while first.advance():
        pass
    if not (second.advance() and first.first and second.first):
        return True  # Its failure is reported as it is.
    stages = (each.weights.detail for each in first.first.optimizers.values() if each.weights)
    now = {number: digest for stage in stages if stage for number, (digest, _) in stage.summaries().items()}
    return all(
        int(tensor.digest, 16) == now.get(n, int(tensor.digest, 16)) for n, tensor in enumerate(second.first.tensors)
    )


def _only_the_rate(found: Found) -> bool:
    """Of a schedule that has come as far on both sides."""
    evidence = found.evidence
    return isinstance(evidence, OtherRate) and bool(evidence.schedule) and len(evidence.rows) == 1


def _count_what_was_lost(comparison: Comparison, whole: Recorded, resumed: Recorded, join: Join) -> None:
    """Equivalence gives the second run the first one's weights and examples, which here it should have had."""
    context, depth = comparison.context, EveryCause()
    lost = across_layouts(whole.trace, resumed.trace, join, context.sides)
    names = [found.subject for found in context.findings if found.cause == "initial-weights" and found.subject]
    if names := list(dict.fromkeys(names + (context.alignment.redrawn if context.alignment else []))):
        evidence = NotRestored(join.update, names, context.covered.tensors, False, False, subject=names[0])
        lost.insert(0, Found(evidence, context.sides, 1))
    causes = {found.cause for found in lost}
    causes |= {"optimizer"} if "optimizer-state" in causes else set()
    context.findings = [found for found in context.findings if found.cause not in causes]
    if "optimizer-state" in causes:  # It holds the rate too.
        context.findings = [found for found in context.findings if not _only_the_rate(found)]
    for found in lost:
        context.findings = depth.add(context.findings, found)
    for found in context.findings:
        found.resumed = found in lost or found.cause in ("learning-rate", "optimizer", "run-length")
        found.update += join.update
    context.update += join.update


def diff_resharded(whole: Side, resumed: Side, runner: Runner) -> Result:
    first = runner.record("whole", whole)
    runner.let_read(resumed, first)
    second = runner.record(
        "resumed", resumed, replace(runner.config, rerun=True, max_steps=1), purpose=", to see where it starts"
    )
    join = find_join(first.trace, second.trace)
    if join.obstacle or not join.exact or first.trace.manifest.failure:
        return Answer(_not_joined(first, second, join)).result()
    with reference(runner, "a", whole, after=join.update) as taped:
        answer = taped.against("b", resumed)
    _count_what_was_lost(answer.comparison, first, second, join)
    if not _repeats(first, taped.first, join):
        answer.comparison.context.findings = []
        answer.comparison.doubts.append(
            f"{whole.label} does not come to the same weights again by update {join.update}, so it cannot be taken up "
            "there. Seed it, and on a GPU add --deterministic."
        )
    result = answer.result()
    result.about.resumed_after = join.update
    if result.coverage:
        result.coverage.not_covered.append("the random streams, which cannot be dealt to other ranks")
    if found := result.about.sharpness:
        scores = [(update + join.update, score) for update, score in found.scores_by_update]
        result.about.sharpness = replace(found, scores_by_update=scores)
    return result
