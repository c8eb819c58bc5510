"""The learning rates, and how their schedules advance."""

import math
from dataclasses import dataclass, field
from typing import Any

from parity.compare.evidence import Evidence, Row, explained_by, found
from parity.compare.pairs import Pair
from parity.compare.runs import NO_SCHEDULER, Rank
from parity.trace.format import BY_HAND
from parity.trace.schema import Value


def same_setting(a: Value, b: Value) -> bool:
    """Two formulas for one schedule may differ in a double's last bit, which no float32 weight can feel."""
    return bool(a == b or (isinstance(a, float) and isinstance(b, float) and math.isclose(a, b, rel_tol=1e-13)))


def _built_at(side: Rank) -> list[str]:
    if schedule := side.optimizer.schedule:
        return side.at(f"builds its {schedule.kind}", schedule.where)
    return side.at("builds its optimizer", side.optimizer.where)


def other_settings(pair: Pair) -> list[Row]:
    mine, theirs = (side.optimizer.schedule for side in pair.sides)
    if not (mine and theirs and mine.kind == theirs.kind):
        return []
    both = ([name, value, theirs.detail.get(name, value)] for name, value in mine.detail.items())
    return [row for row in both if row[1] != row[2]]


def _cadence(side: Rank) -> dict[str, Any] | None:
    """Of a schedule that has not advanced once for each update."""
    steps, done = side.optimizer.schedule_steps, side.optimizer.steps - 1
    if not isinstance(steps, int) or steps == done:
        return None
    counts = {"rank": side.start.world, "micro-batch": len(side.update.micro)}
    once_for_each = [name for name, count in counts.items() if steps == done * count]
    return {"side": side.who, "steps": steps, "updates": done, "once_for_each": once_for_each}


def _by_cadence(pair: Pair, seen: Evidence) -> Evidence | None:
    steps = [side.optimizer.schedule_steps for side in pair.sides]
    told = any(event.name == "schedule(epoch)" for side in pair.sides for event in side.optimizer.events)
    if steps[0] == steps[1] or NO_SCHEDULER in steps or told:
        return None
    cadence = _cadence(pair.b) or _cadence(pair.a)
    return seen.but(pattern="cadence", **cadence) if cadence else None


def _by_ranks(pair: Pair, seen: Evidence) -> Evidence | None:
    """The rates are as the ranks, or as their roots."""
    ranks, rates = pair.b.start.world / pair.a.start.world, seen.rows[0][1:]
    if ranks == 1 or "data-order" in pair.context.causes or not all(isinstance(rate, float) for rate in rates):
        return None
    follows = any(math.isclose(rates[1], rates[0] * ranks**power, rel_tol=1e-6) for power in (1, 0.5))
    return seen.but(pattern="by-ranks") if follows else None


@explained_by(_by_cadence, _by_ranks)
def learning_rate(pair: Pair) -> Evidence | None:
    a, b = pair.a.optimizer, pair.b.optimizer
    if BY_HAND in (a.kind, b.kind):
        return None  # Such a step shows no rate, and is judged by its weights.
    for (mine, theirs), number in pair.groups.items():
        if same_setting(a.lr[mine], b.lr[theirs]):
            continue
        rows: list[Row] = [["learning rate", a.lr[mine], b.lr[theirs]]]
        if a.schedule_steps != b.schedule_steps:
            rows.append(["scheduler steps", a.schedule_steps, b.schedule_steps])
        return found(
            "learning-rate",
            "rate",
            tensor=pair.a.name(number) if len(a.lr) + len(b.lr) > 2 else None,
            schedule=a.schedule and a.schedule.kind,
            schedules=sum(each.schedule_steps != NO_SCHEDULER for each in (a, b)),
            settings=[row[0] for row in other_settings(pair)],
            side=pair.b.who,
            subject="lr",
            rows=rows + other_settings(pair),
            where=_built_at(pair.a) + _built_at(pair.b),
            given=True,
        )
    return None


@dataclass
class _AtTheResumePoint:
    """By rank and optimizer."""

    steps: dict[tuple[int, int], tuple[Value, Value]] = field(default_factory=dict)
    """How far each side's schedule had advanced."""
    stateless: dict[tuple[int, int], bool] = field(default_factory=dict)
    """Whether the resumed run's optimizer came back empty, and so without its rate."""


def _lost_place(pair: Pair) -> Evidence | None:
    """A schedule that resumes at another step, while the rates agree. If the rate moves later on, that will tell."""
    a, b = pair.a.optimizer, pair.b.optimizer
    steps = a.schedule_steps, b.schedule_steps
    if not (pair.takes_up and a.schedule) or steps[0] == steps[1]:
        return None
    later = (each.optimizer for each in pair.context.runs[0].updates_of(pair.a.number) if each.update > pair.a.updates)
    moves = any(each.lr != a.lr for each in later if each.number == a.number)
    if moves or not b.schedule or b.schedule.kind != a.schedule.kind or other_settings(pair):
        pair.context.leave(
            f"the rates past the end of these runs: {pair.b.who} resumes at another step of its schedule"
        )
        return None
    seen = found("learning-rate", "lost-place", steps=steps, side=pair.b.who, subject="lr")
    return seen.but(rows=[["scheduler steps", *steps]], where=_built_at(pair.b))


def restored(pair: Pair) -> Evidence | None:
    """The optimizer's state holds the first step's rate, so a lost schedule may show only at the second."""
    (a, b), context = (side.optimizer for side in pair.sides), pair.context
    known, key, state = context.memory(_AtTheResumePoint), (pair.a.number, a.number), pair.b.update.state
    steps = known.steps.setdefault(key, (a.schedule_steps, b.schedule_steps))
    empty = bool(context.resume_point and context.resume_point.slots and state and not state.slots)
    stateless = known.stateless.setdefault(key, empty)
    if not (pair.resumed and (seen := learning_rate(pair))):
        return _lost_place(pair)
    if stateless and a.schedule and steps[0] == steps[1]:
        return None
    by_the_loss = not a.schedule or "Plateau" in a.schedule.kind
    by_the_epoch = "data-order" in context.causes and a.schedule_steps != a.steps - 1
    if context.outcome.found and not pair.takes_up and steps[0] == steps[1] and (by_the_loss or by_the_epoch):
        return None
    return seen.but(pattern="rate", tensor=None, steps=steps, side=pair.b.who, where=seen.where[-1:])
