"""A warning about weights that were meant to be loaded."""

from parity.compare.evidence import Evidence, Who
from parity.compare.runs import Run
from parity.compare.warnings.watch import Watch, at
from parity.console import plural
from parity.trace.schema import MissedLoad


class NotLoaded(Evidence):
    cause = "weights-not-loaded"
    load: MissedLoad

    def sentence(self, a: Who, b: Who) -> str:
        load = self.load
        text = (
            f"load_state_dict{at(load.where)} matched {load.matched:,} of its {plural(load.keys, 'key')}, and left "
            f"{plural(load.missed, 'parameter')} unloaded, the first being {load.first}."
        )
        if not load.prefix:
            return text
        whose = "stored" if load.in_the_keys else "model's"
        return f"{text} Only the {whose} names begin with {load.prefix!r}."


class NotLoadedWatch(Watch):
    def at_end(self, run: Run) -> Evidence | None:
        loads = (load for end in run.ends for load in end.detail.missed_loads)
        return next((NotLoaded(load, side=run.who, subject=load.first, update=1) for load in loads), None)
