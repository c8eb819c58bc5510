"""What else differs where a finding shows: the order of the loop's events, some settings, or the set-up."""

from collections.abc import Callable
from itertools import groupby, takewhile

from parity.compare.causes import CAUSES
from parity.compare.context import Context
from parity.compare.evidence import Evidence, Row, found
from parity.compare.pairs import Pair
from parity.compare.runs import Rank
from parity.compare.sketches import LAST_BITS
from parity.trace.schema import Event, Value

Circumstance = Callable[[Pair, Evidence], Evidence | None]
"""Called while the pair is at the finding's update, or for one between updates at the next."""
_DOES = {
    "zero_grad": "clears gradients",
    "clip": "clips",
    "unscale": "unscales",
    "schedule": "advances its schedule",
    "schedule(epoch)": "sets its schedule's epoch",
    "average": "updates its average",
}
_PREPARATION = ("collate_fn", "num_workers")
_MOST_SHOWN = 9
_SHOWN = {"backend": "torch.distributed backend"}


def _events(side: Rank) -> list[tuple[str, Event]]:
    """Each with its name as it is shown. Nothing is there to clear before the first backward pass."""
    events, own = side.optimizer.events, (None, side.optimizer.number)
    lead = len(list(takewhile(lambda event: event.name != "backward", events))) if side.updates == 1 else 0
    kept = [event for place, event in enumerate(events) if place >= lead or event.name != "zero_grad"]
    return [(event.name + ("" if event.optimizer in own else " of another optimizer"), event) for event in kept]


def _order(events: list[tuple[str, Event]], concerned: list[str]) -> list[str]:
    names = (name for name, event in events if event.name in (*concerned, "backward", "step"))
    return [name for name, _ in groupby(names)]


def _shown(events: list[tuple[str, Event]]) -> str:
    names = [name for name, _ in groupby(name for name, _ in events)]
    if len(names) > _MOST_SHOWN:
        names[4:-4] = ["..."]
    return ", ".join(names)


def events(pair: Pair, seen: Evidence) -> Evidence | None:
    concerned = CAUSES[seen.cause].events
    both = mine, theirs = _events(pair.a), _events(pair.b)
    if not (concerned and mine and theirs) or _order(mine, concerned) == _order(theirs, concerned):
        return None
    where = [
        line
        for side, listed in zip(pair.sides, both, strict=True)
        for _, event in listed
        if event.name in concerned and event.name in side.own
        for line in side.at(_DOES[event.name], event.where)
    ]
    setting = [side.who for side in pair.sides if "schedule(epoch)" in (each.name for each in side.optimizer.events)]
    alone = setting[0] if len(setting) == 1 and "schedule" in concerned else None
    row = ["since the last step", *map(_shown, both)]
    return found("events", "order", sets_the_epoch=alone, rows=[row], where=list(dict.fromkeys(where)))


def _differing(mine: dict[str, Value], theirs: dict[str, Value], names: list[str]) -> list[Row]:
    return [[name, mine.get(name), theirs.get(name)] for name in names if mine.get(name) != theirs.get(name)]


def loaders(pair: Pair, seen: Evidence) -> Evidence | None:
    mine, theirs, cause = pair.a.loader(), pair.b.loader(), seen.cause
    if cause not in ("data-order", "data-content") or not (mine and theirs and mine.settings and theirs.settings):
        return None
    a, b = mine.settings, theirs.settings
    same = a.get("sampler") == b.get("sampler")
    names = [name for name in a | b if (name in _PREPARATION) == (cause == "data-content")]
    rows = _differing(a, b, [name for name in names if same or (name in a and name in b)])
    where = [*pair.a.at("starts its loader", mine.where), *pair.b.at("starts its loader", theirs.where)]
    settings = found("settings", "differ", same_sampler=same, rows=rows)
    return settings.but(where=where if rows or cause == "data-order" else [])


def scalers(pair: Pair, seen: Evidence) -> Evidence | None:
    mine, theirs = pair.a.scaler, pair.b.scaler
    both = seen.cause == "precision" and mine and theirs
    return found("settings", "differ", rows=_differing(mine, theirs, list(mine))) if both else None


def with_the_setup(seen: Evidence, context: Context) -> Evidence:
    """Where only numbers differ, other threads or hardware are named. They are the cause if the gap is in last bits."""
    if seen.distance is None or context.widened_baseline or not (setup := context.outcome.setup_differences()):
        return seen
    if seen.distance < LAST_BITS and not context.tolerance:
        seen = seen.but(cause="topology", pattern="setup", first=seen, alternatives=[seen.cause], focus=None)
    return seen.explained(
        found("setup", "differs", rows=[[_SHOWN.get(name, name), *values] for name, values in setup.items()])
    )
