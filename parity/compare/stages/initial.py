"""Which tensors the runs have, and the values that they start from."""

from parity.compare.closeness import apart, relative
from parity.compare.evidence import Evidence, Row, Who
from parity.compare.pairing.pair import Pair
from parity.compare.runs import Rank
from parity.trace.balance import elements
from parity.trace.format import unspan


class Architecture(Evidence):
    cause = "initial-weights"


class Untied(Architecture):
    ties: Who
    other: Who
    names: list[str]

    def sentence(self, a: Who, b: Who) -> str:
        return f"{self.ties} ties {' and '.join(self.names)}, and {self.other} keeps them apart."


class ExtraTensor(Architecture):
    has: Who
    lacks: Who
    layout: str

    def sentence(self, a: Who, b: Who) -> str:
        return f"{self.has} trains {self.subject} ({self.layout}), which {self.lacks} does not have."


class OtherLayout(Architecture):
    layouts: tuple[str, str]

    def sentence(self, a: Who, b: Who) -> str:
        return f"{self.subject} is {self.layouts[0]} in {a}, and {self.layouts[1]} in {b}."


class OtherStart(Evidence):
    cause = "initial-weights"
    count: int
    of: int
    gap: float
    unloaded: list[Who]
    unseeded: list[Who]

    def sentence(self, a: Who, b: Who) -> str:
        text = (
            f"{self.count} of {self.of} tensors start from other values. "
            f"The first is {self.subject}, whose values differ {apart(self.gap)}."
        )
        for side in (a, b):
            if side in self.unloaded:
                text += f" {side} does not load it from a state dict, as the other does."
            elif side in self.unseeded:
                text += f" {side} never seeds torch."
        return text


class NotAnotherDraw(Evidence):
    cause = "initial-weights"
    count: int
    of: int

    def sentence(self, a: Who, b: Who) -> str:
        return (
            f"{self.count} of {self.of} tensors start from more than just another draw: "
            f"another initialiser, another constant, or weights that were not loaded. The first is {self.subject}."
        )


def unpaired(pair: Pair) -> tuple[Rank, Rank, int] | None:
    """A tensor that has no counterpart and got a gradient, after its own side and the other."""
    for side, other, paired in ((pair.a, pair.b, set(pair.tensors)), (pair.b, pair.a, set(pair.tensors.values()))):
        detail = side.update.gradients.detail
        for number in unspan(detail.tensors) if detail else side.optimizer.group_of:
            if number not in paired:
                return side, other, number
    return None


def _untied(pair: Pair, rows: list[Row]) -> Evidence | None:
    for number, other in pair.tensors.items():
        mine, theirs = pair.a.tensors[number], pair.b.tensors[other]
        if bool(mine.ties) == bool(theirs.ties):
            continue
        tied, (ties, keeps) = mine if mine.ties else theirs, pair.ordered(bool(mine.ties))
        counts = [sum(tensor.layout == mine.layout for tensor in side.tensors) for side in (ties, keeps)]
        if counts[0] < counts[1]:  # Or the second name is only an alias of the module.
            return Untied(ties.who, keeps.who, [tied.name, *tied.ties], rows=rows)
    return None


def architecture(pair: Pair) -> Evidence | None:
    """A parameter that only one side has. One that gets no gradient and changes nothing is no fault."""
    if pair.same_gradients:
        return None
    rows: list[Row] = [["parameters", *(sum(t.kind == "parameter" for t in rank.tensors) for rank in pair.sides)]]
    if untied := _untied(pair, rows):
        return untied
    if extra := unpaired(pair):
        side, other, number = extra
        return ExtraTensor(side.who, other.who, side.tensors[number].layout, subject=side.name(number), rows=rows)
    return None


def not_another_draw(pair: Pair) -> Evidence | None:
    if not (unlike := pair.b.update.unlike):
        return None
    rows: list[Row] = [[pair.b.name(number), mine, theirs] for number, mine, theirs in unlike[:3]]
    return NotAnotherDraw(len(unlike), len(pair.b.tensors), subject=rows[0][0], rows=rows)


def starting_values(pair: Pair) -> Evidence | None:
    return other_start(pair, pair.a.updates - 1) if pair.a.update.tensors or pair.b.update.tensors else None


def other_start(pair: Pair, seen: int) -> Evidence | None:
    """Among the tensors that both sides first showed after `seen` updates: a later sight may be of a changed one."""
    a, b = pair.sides
    differing = []
    for number, other in pair.tensors.items():
        mine, theirs = a.tensors[number], b.tensors[other]
        if mine.digest == theirs.digest or "cache" in (mine.kind, theirs.kind):
            continue
        if not mine.seen == theirs.seen == seen:
            continue
        if mine.layout != theirs.layout:
            layouts = mine.layout, theirs.layout
            return OtherLayout(layouts, subject=a.name(number), rows=[["dtype and shape", *layouts]])
        if not pair.context.close(mine.sketch, theirs.sketch, elements(mine.layout)):
            differing.append((number, mine, theirs))
    if not differing:
        return None
    number, mine, theirs = differing[0]
    built = [side for side, tensor in ((a, mine), (b, theirs)) if not tensor.loaded]
    return OtherStart(
        len(differing),
        len(pair.tensors),
        relative(mine.sketch, theirs.sketch),
        unloaded=[side.who for side in built if mine.loaded or theirs.loaded],
        unseeded=[side.who for side in built if not side.seeds],
        side=b.who,
        subject=a.name(number),
        rows=[[f"norm of {a.name(n)}", x.sketch[0], y.sketch[0]] for n, x, y in differing[:3]],
        where=a.seeded_at() + b.seeded_at(),
    )
