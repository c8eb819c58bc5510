"""What a reading can stand on: the doubts that keep it from a verdict, and what a pass does not cover."""

import math
from collections.abc import Iterable

from parity.compare.context import Context
from parity.compare.outcome import PASSES, Doubt, Excused, Outcome, Reach
from parity.compare.pairs import Pair, PairOfParts
from parity.compare.runs import Run
from parity.compare.stages.metrics import reports_nan
from parity.console import plural, some


def vouch(outcome: Outcome) -> bool:
    """Whether both traces vouch for their runs. In one that was seen only in part, what differs may be the part."""
    instead = None
    if any(run.trace.manifest.leftovers for run in outcome.runs):
        instead = [each for each in outcome.found if each.cause == "leftover-files"]
    elif any(run.blind_spots() or len(run.ranks) < run.world for run in outcome.runs):
        instead = []
    for run in outcome.runs:
        if problem := run.problem():
            outcome.doubt(run.tell(problem), Doubt.INCOMPLETE, instead)
    return outcome.complete


def count_tensors(context: Context, pairs: Iterable[Pair]) -> None:
    covered, parts = context.outcome.covered, set()
    for pair in pairs:
        parts |= {(pair.a.tensors[n].id, pair.a.tensors[n].digest) for n in pair.tensors if type(pair) is PairOfParts}
        covered.tensors = max(covered.tensors, len(parts or pair.tensors))
        for side in pair.sides:
            if alone := [side.name(n) for n in pair.unpaired(side) if side.tensors[n].kind != "cache"]:
                context.leave(f"{some(alone)}, which only {side.who} has", one_sided=True)


def _proves_nothing(context: Context) -> tuple[str, Doubt] | None:
    a, b = context.runs
    if not a.updates and not b.updates:
        outputs = [output for run in context.runs for each in run.early_evaluations for output in each.tied]
        if not context.inference:
            return "Neither run trained: no step of a torch.optim optimizer was seen.", Doubt.NOTHING_TO_JUDGE
        if not (a.early_evaluations or b.early_evaluations):
            return "Neither run called a model.", Doubt.NO_PASS
        nan = any(math.isnan(output.signed[0]) for output in outputs if output.signed)
        return ("Both runs' outputs hold NaN.", Doubt.NO_PASS) if nan else None
    both = max(a.not_finite, b.not_finite) + context.offset if a.not_finite and b.not_finite else None
    if both and all(each.update >= both for each in context.outcome.found):
        return f"Both runs reached NaN or infinity, by update {both}.", Doubt.NOTHING_TO_JUDGE
    if a.halted or b.halted:
        return "A run was ended early, and shows no difference up to there.", Doubt.NO_PASS
    if not a.trained and not b.trained:
        return f"Neither run trained: no weight changed in {plural(a.updates, 'update')}.", Doubt.NO_PASS
    return ("Both runs report a loss of NaN or infinity.", Doubt.NO_PASS) if reports_nan(a) and reports_nan(b) else None


def _leave_updates(context: Context) -> None:
    runs, unseen = context.runs, []
    if any(run.stopped for run in runs) and not context.plan:  # A tape says itself where it ends.
        unseen.append(f"everything after update {context.update}" if context.update else "every later call")
        if any(run.trace.manifest.finish and run.stopped and not run.cut for run in runs):
            unseen[-1] += ", since --finish found no loop over a DataLoader to end"
    elif any(end.cut for run in runs for end in run.ends):
        unseen.append(f"training after update {context.update}")
    cut_off = (end.detail for run in runs if run.cut for end in run.ends)
    if any(end.copies or end.lookalikes for end in cut_off) and not context.plan:
        unseen.append("copies of the weights, such as a moving average, which are read only where a run ends")
    if context.parted:
        unseen.append(f"everything after the step of update {context.parted[0] - 1}, where one run ends")
    if (read := runs[0].updates_read) is not None:
        unseen.append(f"the gradients and weights of {plural(runs[0].updates - read, 'update')}, which --every skips")
        at_exit = not (context.parted or any(run.cut for run in runs) or "final state" in context.unjudged)
        if (since := runs[0].unread_since) and not at_exit:
            unseen[-1] += f", and so the weights that come of update {since} onwards"
    if context.unjudged:
        stages = ("what the scripts do after training" if stage == "the rest" else stage for stage in context.unjudged)
        unseen.append(f"what an allowed difference reaches: {', '.join(stages)}")
    for what in unseen:
        context.outcome.leave(what, Reach.UPDATES)


def _leave_of_runs(context: Context) -> None:
    mine, theirs = (run.trace.manifest.unseen for run in context.runs)
    unseen = [what for what in mine if what in theirs]
    for run, own, other in ((context.runs[0], mine, theirs), (context.runs[1], theirs, mine)):
        unseen += [f"for {run.label}, {what}" for what in own if what not in other]
        if run.trace.idle:
            unseen.append(f"{plural(len(run.trace.idle), 'process')} of {run.label} that ran a model without training")
    if context.format_1:
        unseen.append("saved files, optimizer state and the order of evaluated outputs, which format 1 does not hold")
    for what in unseen:
        context.outcome.leave(what, Reach.RUN)


def _note_runs(context: Context) -> None:
    outcome = context.outcome
    for run in context.runs:
        for note in run.trace.manifest.notes:
            outcome.note(f"{run.label}: {note}")
        if run.halted:
            outcome.note(f"{run.label} was ended after it had diverged. --keep-going lets it finish.", ["diverged"])
            outcome.note(f"{run.label} was ended early.", ["inconclusive"])
        if run.trace.idle and run.ranks:
            idle = plural(len(run.trace.idle), "process")
            outcome.note(f"{run.label}: {idle} ran a model without training, and was not compared.", restates=True)
    if any(run.stopped for run in context.runs) and not context.plan:
        text = f"The scripts were ended after update {context.runs[0].updates}; nothing later was compared."
        outcome.note(text, PASSES, restates=True)
    if not (context.update or context.inference or context.format_1) and all(run.trace.idle for run in context.runs):
        outcome.note("If the scripts only predict, compare them with --inference.")
    if setup := " and ".join(outcome.setup_differences()):
        outcome.note(f"The runs differ in {setup}, which changed no bit.", ["identical"])
        outcome.note(f"The runs differ in {setup}.", ["close", "equivalent"])


def _note_leeway(context: Context) -> None:
    outcome = context.outcome
    if outcome.tolerated and not context.format_1:
        (update, stage), distance = max(outcome.tolerated.items(), key=lambda item: item[1])
        beyond = " beyond --atol" if context.comparator.tolerance.atol else ""
        text = f"The largest gap{beyond} is {distance:.2g} of the size, at update {update}, in the stage '{stage}'."
        outcome.note(text, ["close"])
    used = {each.allowance for each in outcome.events(Excused)}
    for allowance in outcome.allowances:
        if allowance not in used:
            outcome.note(f"--allow {allowance} was not needed.", PASSES)


def final_digests(runs: tuple[Run, Run]) -> list[str | None]:
    """At exit, unless a run went on past the end of this reading. Then both are of the last update that was read."""
    firsts, after = [run.first for run in runs], any(run.after for run in runs)
    if any(rank and (rank.went_on or (rank.cut and after)) for rank in firsts):
        latest = (rank.optimizer.weights if rank and not rank.unread_since else None for rank in firsts)
        return [weights.digest if weights else None for weights in latest]
    return [rank.end.weights.digest if rank and rank.end else None for rank in firsts]


def close(context: Context, broken: str | None) -> None:
    """Call once nothing more will be found. `broken` is the error of a check that failed."""
    outcome = context.outcome
    outcome.updates = context.update + context.offset
    last = context.parted[0] - 1 if context.parted else context.update
    outcome.covered.updates = len(outcome.covered.scored) or last - context.resumed_after
    if broken:
        outcome.doubt(broken, Doubt.INCOMPLETE)
    if doubt := _proves_nothing(context):
        outcome.doubt(*doubt)
    _leave_updates(context)
    _leave_of_runs(context)
    _note_runs(context)
    _note_leeway(context)
