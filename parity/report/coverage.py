"""What a pass covers, and what it could not see."""

from parity.compare.context import Context
from parity.compare.runs import Run
from parity.console import plural
from parity.report.result import Coverage


def idle_note(run: Run) -> str:
    return f"{run.label}: {plural(len(run.trace.idle), 'process')} ran a model without training, and was not compared."


def stop_note(context: Context) -> str:
    return f"The scripts were ended after update {context.runs[0].updates}; nothing later was compared."


def restated(context: Context) -> list[str]:
    notes = [unseen.note for unseen in context.unseen.values() if unseen.note]
    return [*notes, stop_note(context), *map(idle_note, context.runs)]


def of(context: Context) -> Coverage:
    unseen = []
    if any(run.stopped for run in context.runs) and not context.alignment:
        unseen.append(f"everything after update {context.update}" if context.update else "every later call")
        if any(run.trace.manifest.finish and run.stopped and not run.cut for run in context.runs):
            unseen[-1] += ", since --finish found no loop over a DataLoader to end"
    elif any(end.cut for run in context.runs for end in run.ends):
        unseen.append(f"training after update {context.update}")
    if context.parted:
        unseen.append(f"everything after the step of update {context.parted[0] - 1}, where one run ends")
    if context.unjudged:
        unseen.append(f"what an allowed difference reaches: {', '.join(context.unjudged)}")
    unseen += [each.what for each in context.unseen.values()]
    mine, theirs = (run.trace.manifest.unseen for run in context.runs)
    unseen += [what for what in mine if what in theirs]
    for run, own, other in ((context.runs[0], mine, theirs), (context.runs[1], theirs, mine)):
        unseen += [f"for {run.label}, {what}" for what in own if what not in other]
        if run.trace.idle:
            unseen.append(f"{plural(len(run.trace.idle), 'process')} of {run.label} that ran a model without training")
    if not context.both_current:
        unseen.append("saved files, optimizer state and the order of evaluated outputs, which format 1 does not hold")
    covered = context.covered
    last = context.parted[0] - 1 if context.parted else context.update
    updates = len(context.floor.compared) if context.floor else last - context.joined
    return Coverage(updates, covered.tensors, covered.examples, len(covered.files), len(covered.metrics), unseen)
