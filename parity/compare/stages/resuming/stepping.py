"""What a resumed run's steps depend on: the loss scale, the schedule and the optimizer's state."""

from dataclasses import dataclass, field

from parity.compare.evidence import Evidence, Row, Who
from parity.compare.pairing.pair import Pair
from parity.compare.stages import optimizer, schedule
from parity.compare.stages.loss import OtherLossScale
from parity.compare.stages.resuming import at_the_join, joined
from parity.trace.schema import Value


class LostSchedule(Evidence):
    cause = "learning-rate"
    steps: tuple[Value, Value]

    def sentence(self, a: Who, b: Who) -> str:
        text = f"The learning rate is {self.rows[0][1]!r} in {a}, and {self.rows[0][2]!r} in {b}."
        if self.steps[0] == self.steps[1]:
            return text
        return f"{text} {b} resumes with its schedule at step {self.steps[1]}, where that of {a} is at {self.steps[0]}."


class LostSlots(Evidence):
    cause = "optimizer-state"
    slots: list[str]
    empty: bool

    def sentence(self, a: Who, b: Who) -> str:
        if self.empty:
            return f"The optimizer of {b} resumes with no state, and that of {a} has {', '.join(self.slots)}."
        return f"The optimizer of {b} resumes with other values of {', '.join(self.slots)}."


@dataclass
class _Schedules:
    steps: dict[tuple[int, int], tuple[Value, Value]] = field(default_factory=dict)
    """By rank and optimizer: how far each side's had advanced at the join."""
    stateless: dict[tuple[int, int], bool] = field(default_factory=dict)
    """Whether the resumed run's optimizer came back empty, and so without its rate."""


def _takes_up(pair: Pair) -> bool:
    """Whether this is the first step of one of the resumed run's optimizers."""
    return joined(pair) and pair.b.optimizer.taken_up == pair.b.updates


def loss_scale(pair: Pair) -> Evidence | None:
    scales = [micro.loss.scale or 1.0 for side in pair.sides for micro in side.update.micro[:1]]
    if not at_the_join(pair) or len(set(scales)) < 2:
        return None
    return OtherLossScale(side=pair.b.who, rows=[["loss scale", *scales]], subject="loss scale")


def rate(pair: Pair) -> Evidence | None:
    """The optimizer's state holds the first step's rate, so a lost schedule may show only at the second."""
    (a, b), context = (side.optimizer for side in pair.sides), pair.context
    known, now = context.memory(_Schedules).steps, (a.schedule_steps, b.schedule_steps)
    steps = known.setdefault((pair.a.number, a.number), now)
    state, join = pair.b.update.state, context.join
    empty = bool(join and join.slots and state and not state.slots)
    stateless = context.memory(_Schedules).stateless.setdefault((pair.a.number, a.number), empty)
    if not (joined(pair) and (found := schedule.learning_rate(pair))):
        return None
    if stateless and a.schedule and steps[0] == steps[1]:
        return None
    by_the_loss = not a.schedule or "Plateau" in a.schedule.kind
    by_the_epoch = "data-order" in context.causes and a.schedule_steps != a.steps - 1
    if context.findings and not _takes_up(pair) and steps[0] == steps[1] and (by_the_loss or by_the_epoch):
        return None
    return LostSchedule(steps, side=pair.b.who, subject="lr", rows=found.rows, where=found.where[-1:])


def settings(pair: Pair) -> Evidence | None:
    """Some schedules move the momentum too."""
    follows = "learning-rate" in pair.context.causes and pair.a.optimizer.schedule
    return optimizer.settings(pair) if _takes_up(pair) and not follows else None


def state(pair: Pair) -> Evidence | None:
    mine, theirs, join = pair.a.update.state, pair.b.update.state, pair.context.join
    if not (_takes_up(pair) and theirs and join) or pair.a.optimizer.steps == 1:
        return None
    rows: list[Row] = []
    for name, values in mine.slots.items() if mine else ():
        other = theirs.slots.get(name)
        if pair.gaps(values, other, one_sided=True) if other else values.sketch[0]:
            rows.append([f"norm of {name}", values.sketch[0], other.sketch[0] if other else None])
    # A rank that saves nothing has no record of its state there.
    unrecorded = join.slots if not (mine or theirs.slots) and pair.a.optimizer.of == 1 else []
    if not (slots := sorted([row[0].removeprefix("norm of ") for row in rows] or unrecorded)):
        return None
    return LostSlots(slots, not theirs.slots, side=pair.b.who, subject=slots[0], rows=rows)
