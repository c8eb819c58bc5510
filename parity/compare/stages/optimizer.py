"""The optimizer's settings, its own state, such as Adam's moments, and the weights that its step leaves."""

from collections.abc import Iterator

from msgspec import UNSET

from parity.compare.comparators import Scoring
from parity.compare.context import Context
from parity.compare.evidence import Evidence, Focus, Row, found
from parity.compare.pairs import GlobalUpdate, Pair, worst
from parity.compare.runs import Run
from parity.compare.sketches import Gap
from parity.compare.stages.schedule import same_setting
from parity.trace.format import BY_HAND
from parity.trace.schema import State, Value

# These choose a kernel, not an algorithm. They are a cause only if the weights then differ.
_KERNELS = ("foreach", "fused", "capturable", "differentiable")


def algorithm(kind: str, settings: dict[str, Value]) -> dict[str, Value]:
    """Settings, with Adam and AdamW told apart only where weight decay makes them differ."""
    settings = {name: value for name, value in settings.items() if name not in _KERNELS}
    decoupled = settings.pop("decoupled_weight_decay", False) or kind == "AdamW"
    return settings | ({"decoupled_weight_decay": decoupled} if settings.get("weight_decay") else {})


def _other_settings(pair: Pair) -> Iterator[tuple[Row, int]]:
    """A row for each, with a tensor that it applies to."""
    a, b = pair.a.optimizer, pair.b.optimizer
    for (group_a, group_b), number in pair.groups.items():
        mine, theirs = algorithm(a.kind, a.settings[group_a]), algorithm(b.kind, b.settings[group_b])
        for name in mine:
            if name in theirs and not same_setting(mine[name], theirs[name]):
                yield [name, mine[name], theirs[name]], number


def _other_class(pair: Pair) -> bool:
    """Another class with other settings counts once its steps differ. Scores judge those at the stage of the step."""
    a, b = pair.a.optimizer, pair.b.optimizer
    if a.kind == b.kind or not pair.groups:
        return False
    mine, theirs = (algorithm(each.kind, each.settings[0]) for each in (a, b))
    numeric = [{name for name, value in side.items() if isinstance(value, float | list)} for side in (mine, theirs)]
    if numeric[0] <= theirs.keys() and numeric[1] <= mine.keys():
        return False
    return not isinstance(pair.context.comparator, Scoring) and bool(pair.changes("step"))


def _built_at(pair: Pair) -> list[str]:
    return [line for side in pair.sides for line in side.at("builds its optimizer", side.optimizer.where)]


def _setting(pair: Pair, row: Row, tensor: str | None = None) -> Evidence:
    what = f"The optimizer's {row[0]}{f' for {tensor}' if tensor else ''}"
    return found("optimizer", "setting", what=what, tensor=tensor, side=pair.b.who, subject=row[0], rows=[row])


def settings(pair: Pair) -> Evidence | None:
    steps, kinds = (pair.a.update.optimizer, pair.b.update.optimizer), [side.optimizer.kind for side in pair.sides]
    if BY_HAND in kinds:
        return None
    if _other_class(pair) and not pair.context.excuses(seen := _setting(pair, ["class", *kinds])):
        return seen.but(where=_built_at(pair), focus=Focus.STEP)
    if all(news is UNSET for step in steps for news in (step.kind, step.settings, step.members)):
        return None
    differing: dict[str, Evidence] = {}
    for row, number in _other_settings(pair):
        seen = _setting(pair, row, pair.a.name(number) if len(pair.groups) > 1 else None)
        if row[0] not in differing and not pair.context.excuses(seen.but(given=True)):
            differing[row[0]] = seen
    first = next(iter(differing.values()), None)
    return first and first.but(rows=[each.rows[0] for each in differing.values()], where=_built_at(pair))


def restored_settings(pair: Pair) -> Evidence | None:
    follows = "learning-rate" in pair.context.causes and pair.a.optimizer.schedule  # Some move the momentum too.
    return settings(pair) if pair.takes_up and not follows else None


def _other_slot(pair: Pair, mine: State, theirs: State) -> Evidence | None:
    if mine.slots.keys() != theirs.slots.keys() and mine.slots and theirs.slots:
        pair.context.leave("the optimizer state that only one side keeps")
    for name, values in mine.slots.items():
        if name in theirs.slots and (gaps := pair.gaps(values, theirs.slots[name])):
            return found("optimizer-state", "slot", tensor=gaps[0].name, **worst(gaps, name)).but(
                subject=name, focus=Focus.STATE
            )
    return None


def state(pair: Pair) -> Evidence | None:
    """Before an optimizer's first step, and after a save or a load."""
    mine, theirs = pair.a.update.state, pair.b.update.state
    if not (mine and theirs) or pair.a.optimizer.kind != pair.b.optimizer.kind:
        return None
    if bool(mine.slots) == bool(theirs.slots):
        return _other_slot(pair, mine, theirs)
    filled = [name for name, values in (mine.slots | theirs.slots).items() if values.sketch[0]]
    side = pair.b.who if mine.slots else pair.a.who
    return found("optimizer-state", "no-state", slots=filled, side=side, subject=filled[0]) if filled else None


def state_at_exit(pair: Pair) -> Evidence | None:
    assert pair.a.end and pair.b.end
    mine, theirs = ({each.number: each for each in end.states} for end in (pair.a.end, pair.b.end))
    for x, y in pair.optimizers:
        alike = x in mine and y in theirs and pair.a.optimizers[x].kind == pair.b.optimizers[y].kind
        if alike and (seen := _other_slot(pair, mine[x], theirs[y])):
            return seen.but(after_training=True)
    return None


def restored_state(pair: Pair) -> Evidence | None:
    mine, theirs, point = pair.a.update.state, pair.b.update.state, pair.context.resume_point
    if not (pair.takes_up and theirs and point) or pair.a.optimizer.steps == 1:
        return None
    rows: dict[str, Row] = {}
    for name, values in mine.slots.items() if mine else ():
        other = theirs.slots.get(name)
        if pair.gaps(values, other, one_sided=True) if other else values.sketch[0]:
            rows[name] = [f"norm of {name}", values.sketch[0], other.sketch[0] if other else None]
    # A rank that saves nothing has no record of its state there.
    unrecorded = point.slots if not (mine or theirs.slots) and pair.a.optimizer.of == 1 else []
    if not (slots := sorted(rows or unrecorded)):
        return None
    seen = found("optimizer-state", "slot" if theirs.slots else "no-state", slots=slots, tensor=None)
    return seen.but(
        side=pair.b.who, subject=slots[0], rows=list(rows.values()), focus=Focus.STATE if theirs.slots else None
    )


def _follows_from_lost_state(known: Evidence) -> bool:
    """That state holds the rate too, which a schedule that has come as far on both sides does not set again."""
    only_the_rate = known.cause == "learning-rate" and bool(known.facts["schedule"]) and len(known.rows) == 1
    return only_the_rate or known.cause in ("optimizer", "optimizer-state")


def restored_state_on_another_layout(context: Context) -> Evidence | None:
    point, resumed = context.resume_point, Run(context.runs[1].trace)
    if not (point and point.exact and point.slots and resumed.advance()):
        return None
    states = [rank.update.state for rank in resumed.active]
    if not all(each and not any(slot.sketch[0] for slot in each.slots.values()) for each in states):
        return None
    seen = found("optimizer-state", "no-state", slots=sorted(point.slots), subject=min(point.slots))
    return seen.but(side=context.sides[1], update=point.update + 1, displaces=_follows_from_lost_state)


def _other_step(pair: Pair, gaps: list[Gap], what: str, setting: str | None) -> Evidence:
    fresh = [side.who for side in pair.sides if side.optimizer.steps == 1]
    seen = found("optimizer", "step", setting=setting, rebuilt=fresh[0] if len(fresh) == 1 else None)
    return seen.but(side=pair.b.who, where=_built_at(pair), **worst(gaps, what))


def step(pair: Pair) -> Evidence | None:
    a, b = pair.sides
    if a.update.skipped != b.update.skipped:
        return found("precision", "skips", skips=a.who if a.update.skipped else b.who, side=b.who)
    if not (gaps := pair.changes("step")):
        return None
    rows: list[Row] = [["class", a.optimizer.kind, b.optimizer.kind]]
    rows += [[name, *(side.optimizer.settings[0].get(name) for side in pair.sides)] for name in _KERNELS]
    rows = [row for row in rows if (row[1] or False) != (row[2] or False)]
    seen = _other_step(pair, gaps, "norm", rows[0][0] if rows else None)
    explained = seen.facts["rebuilt"] or (rows and a.optimizer.kind == b.optimizer.kind)
    return seen.but(rows=[*rows, *seen.rows], focus=None if explained else Focus.STEP)


def whole_step(whole: GlobalUpdate) -> Evidence | None:
    """A choice of kernel only rounds, and the scores have allowed for that."""
    gaps, other_class = whole.changes("step"), whole.a.optimizer.kind != whole.b.optimizer.kind
    if not gaps or (
        other_class
        and whole.context.excuses(_setting(whole, ["class", whole.a.optimizer.kind, whole.b.optimizer.kind]))
    ):
        return None
    return _other_step(whole, gaps, "step", "class" if other_class else None).but(focus=Focus.STEP)
