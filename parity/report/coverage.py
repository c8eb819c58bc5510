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
        unseen.append(f"everything after update {context.update}")
    unseen += [each.what for each in context.unseen.values()]
    for run in context.runs:
        if run.trace.idle:
            unseen.append(f"{plural(len(run.trace.idle), 'process')} of {run.label} that ran a model without training")
    if not context.both_current:
        unseen.append("saved files, optimizer state and the order of evaluated outputs, which format 1 does not hold")
    covered = context.covered
    return Coverage(context.update, covered.tensors, covered.examples, len(covered.files), len(covered.metrics), unseen)
