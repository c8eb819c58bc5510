"""The optimizer's settings, and the weights that its step leaves."""

from collections.abc import Iterator

from msgspec import UNSET

from parity.compare.closeness import apart
from parity.compare.evidence import Evidence, Focus, Row, Who
from parity.compare.pairing.gaps import gap_rows
from parity.compare.pairing.pair import Pair
from parity.compare.stages.schedule import same_setting
from parity.trace.format import BY_HAND
from parity.trace.schema import Value

# These choose a kernel, not an algorithm. They are a cause only if the weights then differ.
_KERNELS = ("foreach", "fused", "capturable", "differentiable")


class OtherSetting(Evidence):
    cause = "optimizer"
    tensor: str | None

    def sentence(self, a: Who, b: Who) -> str:
        name, mine, theirs = self.rows[0]
        which = f" for {self.tensor}" if self.tensor else ""
        return f"The optimizer's {name}{which} is {mine!r} in {a}, and {theirs!r} in {b}."


class SkipsAlone(Evidence):
    cause = "precision"
    skips: Who

    def sentence(self, a: Who, b: Who) -> str:
        return f"Only {self.skips} skips this step, because its scaled gradients overflowed."


class OtherStep(Evidence):
    cause = "optimizer"
    setting: str | None
    """A choice of class or kernel that differs."""
    rebuilt: Who | None

    def sentence(self, a: Who, b: Who) -> str:
        if self.setting:
            why = f"The optimizers differ in {self.setting}."
        elif self.rebuilt:
            why = f"{self.rebuilt} has built a new optimizer, which starts with no state."
        else:
            why = "The settings agree, so its state or code differs, or weights were changed outside it."
        return (
            f"From the same gradients and rates, the step leaves values of {self.subject or 'the weights'} that "
            f"differ {apart(self.distance)}. {why}"
        )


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
        numeric = [{n for n, v in side.items() if isinstance(v, float | list)} for side in (mine, theirs)]
        if a.kind != b.kind and not (numeric[0] <= theirs.keys() and numeric[1] <= mine.keys()):
            yield ["class", a.kind, b.kind], number
            continue
        for name in mine:
            if name in theirs and not same_setting(mine[name], theirs[name]):
                yield [name, mine[name], theirs[name]], number


def _built_at(pair: Pair) -> list[str]:
    return [line for side in pair.sides for line in side.at("builds its optimizer", side.optimizer.where)]


def settings(pair: Pair) -> Evidence | None:
    steps = pair.a.update.optimizer, pair.b.update.optimizer
    if all(news is UNSET for step in steps for news in (step.kind, step.settings, step.members)):
        return None
    if BY_HAND in (pair.a.optimizer.kind, pair.b.optimizer.kind):
        return None
    found: dict[str, Evidence] = {}
    for row, number in _other_settings(pair):
        tensor, name = pair.a.name(number) if len(pair.groups) > 1 else None, row[0]
        evidence = OtherSetting(tensor, side=pair.b.who, subject=name, rows=[row], given=name != "class")
        if name not in found and not pair.context.excuses(evidence):
            found[name] = evidence
    if first := next(iter(found.values()), None):
        first.rows, first.where = [each.rows[0] for each in found.values()], _built_at(pair)
    return first


def weights(pair: Pair) -> Evidence | None:
    a, b = pair.sides
    if a.update.skipped != b.update.skipped:
        return SkipsAlone(a.who if a.update.skipped else b.who, side=b.who)
    if not (gaps := pair.gaps(a.update.weights, b.update.weights, weights=True)):
        return None
    rows: list[Row] = [["class", a.optimizer.kind, b.optimizer.kind]]
    rows += [[name, *(side.optimizer.settings[0].get(name) for side in pair.sides)] for name in _KERNELS]
    rows = [row for row in rows if (row[1] or False) != (row[2] or False)]
    fresh = [side.who for side in pair.sides if side.optimizer.steps == 1]
    return OtherStep(
        setting=rows[0][0] if rows else None,
        rebuilt=fresh[0] if len(fresh) == 1 else None,
        side=b.who,
        subject=gaps[0].name or None,
        rows=rows + gap_rows(gaps, "norm"),
        distance=gaps[0].distance,
        focus=None if rows or len(fresh) == 1 or a.updates == 1 else Focus.WEIGHTS,
        where=_built_at(pair),
    )
