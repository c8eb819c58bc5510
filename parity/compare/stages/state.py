"""The optimizer's own state, such as Adam's moments: before its first step, after a save or a load, and at exit."""

from parity.compare.closeness import apart
from parity.compare.evidence import Evidence, Who
from parity.compare.pairing.gaps import gap_rows
from parity.compare.pairing.pair import Pair
from parity.trace.schema import State


class OtherSlot(Evidence):
    cause = "optimizer-state"
    tensor: str

    def sentence(self, a: Who, b: Who) -> str:
        whose = f" for {self.tensor}" if self.tensor else ""
        return f"The optimizer's {self.subject}{whose} differs {apart(self.distance)}."


class NoState(Evidence):
    cause = "optimizer-state"
    slots: list[str]

    def sentence(self, a: Who, b: Who) -> str:
        return f"The optimizer of {self.side} has no state yet, and the other's has {', '.join(self.slots)}."


def _other_slot(pair: Pair, mine: State, theirs: State) -> Evidence | None:
    if mine.slots.keys() != theirs.slots.keys() and mine.slots and theirs.slots:
        pair.context.leave("the optimizer state that only one side keeps")
    for name, values in mine.slots.items():
        if name in theirs.slots and (gaps := pair.gaps(values, theirs.slots[name])):
            return OtherSlot(gaps[0].name, subject=name, rows=gap_rows(gaps, name), distance=gaps[0].distance)
    return None


def before_the_step(pair: Pair) -> Evidence | None:
    mine, theirs = pair.a.update.state, pair.b.update.state
    if not (mine and theirs) or pair.a.optimizer.kind != pair.b.optimizer.kind:
        return None
    if bool(mine.slots) != bool(theirs.slots):
        filled = [name for name, values in (mine.slots | theirs.slots).items() if values.sketch[0]]
        return NoState(filled, side=pair.b.who if mine.slots else pair.a.who, subject=filled[0]) if filled else None
    return _other_slot(pair, mine, theirs)


def at_exit(pair: Pair) -> Evidence | None:
    assert pair.a.end and pair.b.end
    mine, theirs = ({state.number: state for state in end.states} for end in (pair.a.end, pair.b.end))
    for x, y in pair.optimizers:
        alike = x in mine and y in theirs and pair.a.optimizers[x].kind == pair.b.optimizers[y].kind
        if alike and (found := _other_slot(pair, mine[x], theirs[y])):
            found.after_training = True
            return found
    return None
