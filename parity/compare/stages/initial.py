"""Which tensors the runs have, and the values that they start from."""

from parity.compare.closeness import apart, relative
from parity.compare.evidence import Evidence, Focus, Row, Who
from parity.compare.pairing.pair import Pair
from parity.compare.runs import Rank
from parity.console import plural
from parity.trace.balance import elements
from parity.trace.format import unspan
from parity.trace.schema import MissedLoad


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


class Unregistered(Evidence):
    cause = "trainable"
    has: Who

    def sentence(self, a: Who, b: Who) -> str:
        return (
            f"{self.has} trains {self.subject}. {self.side} gets the very same loss, so it uses those values too, "
            "but they are not among its model's parameters, and its optimizer does not have them."
        )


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
    both_load: bool
    same_seed: bool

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


class MissedByALoad(Evidence):
    cause = "initial-weights"
    load: MissedLoad

    def sentence(self, a: Who, b: Who) -> str:
        return f"{self.subject} starts from other values. In {self.side}, {missed(self.load)}"


class NeverFilled(Evidence):
    cause = "initial-weights"

    def sentence(self, a: Who, b: Who) -> str:
        return (
            f"The outputs differ, and the buffer {self.subject} looks never to have been filled in {self.side}. "
            "It is not persistent, so no state dict holds it."
        )


class NotAnotherDraw(Evidence):
    cause = "initial-weights"
    count: int
    of: int

    def sentence(self, a: Who, b: Who) -> str:
        return (
            f"{self.count} of {self.of} tensors start from more than just another draw: "
            f"another initialiser, another constant, or weights that were not loaded. The first is {self.subject}."
        )


def missed(load: MissedLoad) -> str:
    text = (
        f"load_state_dict{f' at {load.where}' if load.where else ''} matched {load.matched:,} of its "
        f"{plural(load.keys, 'key')}, and left {plural(load.missed, 'parameter')} unloaded, "
        f"the first being {load.first}."
    )
    whose = "stored" if load.in_the_keys else "model's"
    return f"{text} Only the {whose} names begin with {load.prefix!r}." if load.prefix else text


def never_filled(pair: Pair) -> Evidence | None:
    """Memory that was only set aside holds zeros, or numbers of no sensible size."""
    for number, other in pair.tensors.items() if pair.a.updates == 1 else ():
        both = pair.a.tensors[number], pair.b.tensors[other]
        norms = [tensor.sketch[0] for tensor in both]
        empty = [not 1e-20 < norm < 1e20 for norm in norms]
        if both[0].kind == both[1].kind == "cache" and both[0].layout == both[1].layout and empty[0] != empty[1]:
            name = pair.a.name(number)
            return NeverFilled(
                side=pair.sides[empty[1]].who,
                subject=name,
                rows=[[f"norm of {name}", *norms]],
                alternatives=["forward"],
            )
    return None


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


def _used_all_the_same(pair: Pair, side: Rank) -> int | None:
    """A matrix that only `side` has, and that the loss depends on. A vector, or zeros, may start as an identity."""
    losses = [[micro.loss.digest for micro in each.update.micro] for each in pair.sides]
    detail, paired = side.update.gradients.detail, set(pair.tensors if side is pair.a else pair.tensors.values())
    if not (pair.context.both_current and detail and losses[0] == losses[1]) or pair.context.alignment:
        return None
    moved = (number for number, (_, sketch) in detail.summaries().items() if sketch[0] and number not in paired)
    return next((n for n in moved if "," in side.tensors[n].layout and side.tensors[n].sketch[0]), None)


def architecture(pair: Pair) -> Evidence | None:
    """A parameter that only one side has. One that gets no gradient and changes nothing is no fault."""
    if pair.same_gradients:
        return None
    rows: list[Row] = [["parameters", *(sum(t.kind == "parameter" for t in rank.tensors) for rank in pair.sides)]]
    if untied := _untied(pair, rows):
        return untied
    if extra := unpaired(pair):
        side, other, number = extra
        if (used := _used_all_the_same(pair, side)) is not None:
            return Unregistered(
                side.who, side=other.who, subject=side.name(used), rows=rows, alternatives=["initial-weights"]
            )
        return ExtraTensor(side.who, other.who, side.tensors[number].layout, subject=side.name(number), rows=rows)
    return None


def not_another_draw(pair: Pair) -> Evidence | None:
    count = len(pair.b.tensors)
    rows: list[Row] = [[pair.b.name(number), mine, theirs] for number, mine, theirs in pair.b.update.unlike]
    rows = [row for row in rows if not pair.context.excuses(NotAnotherDraw(1, count, subject=row[0], given=True))]
    return NotAnotherDraw(len(rows), count, subject=rows[0][0], rows=rows[:3]) if rows else None


def starting_values(pair: Pair) -> Evidence | None:
    return other_start(pair, pair.a.updates - 1) if pair.a.update.tensors or pair.b.update.tensors else None


def other_start(pair: Pair, seen: int) -> Evidence | None:
    """Among the tensors that both sides first showed after `seen` updates: a later sight may be of a changed one."""
    a, b = pair.sides
    differing = []
    for number, other in pair.tensors.items():
        mine, theirs = a.tensors[number], b.tensors[other]
        if mine.start == theirs.start or "cache" in (mine.kind, theirs.kind):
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
    loads = [(side, load) for side in pair.sides if side.current for load in side.update.detail.missed_loads[:1]]
    if len(loads) == 1 and not (mine if loads[0][0] is a else theirs).loaded:
        row = [f"norm of {a.name(number)}", mine.sketch[0], theirs.sketch[0]]
        return MissedByALoad(loads[0][1], side=loads[0][0].who, subject=a.name(number), rows=[row])
    built = [side for side, tensor in ((a, mine), (b, theirs)) if not tensor.loaded]
    return OtherStart(
        len(differing),
        len(pair.tensors),
        relative(mine.sketch, theirs.sketch),
        unloaded=[side.who for side in built if mine.loaded or theirs.loaded],
        unseeded=[side.who for side in built if not side.seeds],
        both_load=not built,
        same_seed=bool(a.seeds and b.seeds) and a.seeds[0].seed == b.seeds[0].seed,
        focus=Focus.WEIGHTS if (a.seeds and b.seeds) or len(built) < 2 else None,
        distance=pair.context.by_the_setup(max(relative(x.sketch, y.sketch) for _, x, y in differing)),
        side=b.who,
        subject=a.name(number),
        rows=[[f"norm of {a.name(n)}", x.sketch[0], y.sketch[0]] for n, x, y in differing[:3]],
        where=a.seeded_at() + b.seeded_at(),
    )
