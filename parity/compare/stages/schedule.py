"""The learning rates, and how their schedules advance."""

import math
from dataclasses import dataclass

from parity.compare.evidence import Evidence, Row, Who
from parity.compare.pairing.pair import Pair
from parity.compare.runs import NO_SCHEDULER, Rank
from parity.console import plural
from parity.trace.format import BY_HAND
from parity.trace.schema import Value


@dataclass(frozen=True)
class Cadence:
    """A schedule that has not advanced once for each update."""

    steps: int
    updates: int
    once_for_each: list[str]

    def __str__(self) -> str:
        if self.steps < self.updates:
            count = f"{plural(self.steps, 'time')} in {plural(self.updates, 'update')}"
            return f"has advanced its schedule {count}: perhaps once an epoch"
        if self.once_for_each:
            return f"advances its schedule once for each {' or '.join(self.once_for_each)}"
        return "advances its schedule ahead of its updates"


class OtherRate(Evidence):
    cause = "learning-rate"
    rates: tuple[Value, Value]
    tensor: str | None
    cadence: Cadence | None
    by_ranks: bool = False
    settings: list[str] = []
    """Those in which the schedules differ."""
    schedule: str = ""

    def sentence(self, a: Who, b: Who) -> str:
        whose = f" of {self.tensor}" if self.tensor else ""
        text = f"The learning rate{whose} is {self.rates[0]!r} in {a}, and {self.rates[1]!r} in {b}."
        if self.by_ranks and not self.cadence:
            return f"{text} It follows the number of ranks, though the global batch does not."
        if self.settings and not self.cadence:
            return f"{text} Their {self.schedule} schedules differ in {' and '.join(self.settings)}."
        return f"{text} {self.side} {self.cadence}." if self.cadence else text


def same_setting(a: Value, b: Value) -> bool:
    """Two formulas for one schedule may differ in a double's last bit, which no float32 weight can feel."""
    return bool(a == b or (isinstance(a, float) and isinstance(b, float) and math.isclose(a, b, rel_tol=1e-13)))


def _cadence(side: Rank) -> Cadence | None:
    steps, done = side.optimizer.schedule_steps, side.optimizer.steps - 1
    if not isinstance(steps, int) or steps == done:
        return None
    counts = {"rank": side.start.world, "micro-batch": len(side.update.micro)}
    return Cadence(steps, done, [name for name, count in counts.items() if steps == done * count])


def _by_ranks(pair: Pair, rates: tuple[Value, Value]) -> bool:
    """Whether the rates are as the ranks, or as their roots."""
    ranks = pair.b.start.world / pair.a.start.world
    if ranks == 1 or "data-order" in pair.context.causes or not all(isinstance(rate, float) for rate in rates):
        return False
    return any(math.isclose(rates[1], rates[0] * ranks**power, rel_tol=1e-6) for power in (1, 0.5))


def _built_at(side: Rank) -> list[str]:
    if schedule := side.optimizer.schedule:
        return side.at(f"builds its {schedule.kind}", schedule.where)
    return side.at("builds its optimizer", side.optimizer.where)


def _other_settings(pair: Pair) -> list[Row]:
    mine, theirs = (side.optimizer.schedule for side in pair.sides)
    if not (mine and theirs and mine.kind == theirs.kind):
        return []
    shared = (name for name in mine.detail if name in theirs.detail)
    return [
        [name, mine.detail[name], theirs.detail[name]] for name in shared if mine.detail[name] != theirs.detail[name]
    ]


def learning_rate(pair: Pair) -> Evidence | None:
    a, b = pair.sides
    if BY_HAND in (a.optimizer.kind, b.optimizer.kind):
        return None  # Such a step shows no rate, and is judged by its weights.
    for (mine, theirs), number in pair.groups.items():
        rates = a.optimizer.lr[mine], b.optimizer.lr[theirs]
        if same_setting(*rates):
            continue
        rows: list[Row] = [["learning rate", *rates]]
        steps = a.optimizer.schedule_steps, b.optimizer.schedule_steps
        side, cadence = b, None
        if steps[0] != steps[1]:
            rows.append(["scheduler steps", *steps])
        told = any(event.name == "schedule(epoch)" for each in pair.sides for event in each.optimizer.events)
        if steps[0] != steps[1] and NO_SCHEDULER not in steps and not told:
            side = a if _cadence(a) and not _cadence(b) else b
            cadence = _cadence(side)
        tensor = a.name(number) if len(a.optimizer.lr) + len(b.optimizer.lr) > 2 else None
        where = _built_at(a) + _built_at(b)
        settings, kind = _other_settings(pair), a.optimizer.schedule.kind if a.optimizer.schedule else ""
        facts = rates, tensor, cadence, _by_ranks(pair, rates), [row[0] for row in settings], kind
        return OtherRate(*facts, side=side.who, subject="lr", rows=rows + settings, where=where, given=True)
    return None
