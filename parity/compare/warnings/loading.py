"""A warning about weights that were meant to be loaded."""

from parity.compare.evidence import Evidence, Who
from parity.compare.runs import Run
from parity.compare.stages.initial import missed
from parity.compare.warnings.watch import Watch
from parity.trace.schema import MissedLoad


class NotLoaded(Evidence):
    cause = "weights-not-loaded"
    load: MissedLoad

    def sentence(self, a: Who, b: Who) -> str:
        return missed(self.load)


class NotLoadedWatch(Watch):
    def at_end(self, run: Run) -> Evidence | None:
        loads = (load for end in run.ends for load in end.detail.missed_loads)
        return next((NotLoaded(load, side=run.who, subject=load.first, update=1) for load in loads), None)
