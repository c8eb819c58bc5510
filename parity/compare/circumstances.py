"""What else differs where a finding shows: the order of the loop's events, or the settings of the objects involved."""

from itertools import groupby, takewhile

from parity.compare.evidence import Evidence, Found, Row, Who
from parity.compare.pairing.pair import Pair
from parity.compare.runs import Rank
from parity.trace.schema import Event, Value

_CONCERNED = {
    "accumulation": ("zero_grad",),
    "gradient": ("zero_grad",),
    "clipping": ("clip", "unscale"),
    "learning-rate": ("schedule", "schedule(epoch)"),
    "weight-average": ("average",),
}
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


class OtherEvents(Evidence):
    sets_the_epoch: Who | None

    def sentence(self, a: Who, b: Who) -> str:
        if self.sets_the_epoch:
            return f"Only {self.sets_the_epoch} gives scheduler.step an argument, which it takes for the epoch."
        return ""


class Settings(Evidence):
    """Its rows are those that differ."""

    def sentence(self, a: Who, b: Who) -> str:
        return ""


class LoaderSettings(Settings):
    same_sampler: bool
    seeded: bool
    """Whether both samplers have a seed of their own."""


def _events(side: Rank) -> list[tuple[str, Event]]:
    """Each with its name as it is shown. Nothing is there to clear before the first backward pass."""
    events, own = side.optimizer.events, (None, side.optimizer.number)
    lead = len(list(takewhile(lambda event: event.name != "backward", events))) if side.updates == 1 else 0
    kept = [event for place, event in enumerate(events) if place >= lead or event.name != "zero_grad"]
    return [(event.name + ("" if event.optimizer in own else " of another optimizer"), event) for event in kept]


def _order(events: list[tuple[str, Event]], concerned: tuple[str, ...]) -> list[str]:
    names = (name for name, event in events if event.name in (*concerned, "backward", "step"))
    return [name for name, _ in groupby(names)]


def _shown(events: list[tuple[str, Event]]) -> str:
    names = [name for name, _ in groupby(name for name, _ in events)]
    if len(names) > _MOST_SHOWN:
        names[4:-4] = ["..."]
    return ", ".join(names)


def _other_events(pair: Pair, concerned: tuple[str, ...]) -> Evidence | None:
    both = mine, theirs = _events(pair.a), _events(pair.b)
    if not (mine and theirs) or _order(mine, concerned) == _order(theirs, concerned):
        return None
    where = [
        line
        for side, events in zip(pair.sides, both, strict=True)
        for _, event in events
        if event.name in concerned and event.name in side.own
        for line in side.at(_DOES[event.name], event.where)
    ]
    setting = [side.who for side in pair.sides if "schedule(epoch)" in (each.name for each in side.optimizer.events)]
    alone = setting[0] if len(setting) == 1 and "schedule" in concerned else None
    return OtherEvents(alone, rows=[["since the last step", *map(_shown, both)]], where=list(dict.fromkeys(where)))


def _differing(mine: dict[str, Value], theirs: dict[str, Value], names: list[str]) -> list[Row]:
    return [[name, mine.get(name), theirs.get(name)] for name in names if mine.get(name) != theirs.get(name)]


def _loaders(pair: Pair, cause: str) -> Evidence | None:
    mine, theirs = pair.a.loader(), pair.b.loader()
    if not (mine and theirs and mine.settings and theirs.settings):
        return None
    a, b = mine.settings, theirs.settings
    same = a.get("sampler") == b.get("sampler")
    names = [name for name in a | b if (name in _PREPARATION) == (cause == "data-content")]
    rows = _differing(a, b, [name for name in names if same or (name in a and name in b)])
    where = [*pair.a.at("starts its loader", mine.where), *pair.b.at("starts its loader", theirs.where)]
    return LoaderSettings(
        same, "seed" in a and "seed" in b, rows=rows, where=where if rows or cause == "data-order" else []
    )


def add_circumstances(found: Found, pair: Pair) -> None:
    """Call while the pair is at the finding's update, or for one between updates at the next."""
    a, b = pair.sides
    found.own = (a if found.evidence.side == a.who else b).own
    if not (a.current and b.current):
        return
    if found.cause in _CONCERNED:
        found.circumstances = _other_events(pair, _CONCERNED[found.cause])
    elif found.cause in ("data-order", "data-content") and not pair.context.alignment:
        found.circumstances = _loaders(pair, found.cause)
    elif found.cause == "precision" and a.scaler and b.scaler:
        found.circumstances = Settings(rows=_differing(a.scaler, b.scaler, list(a.scaler)))
