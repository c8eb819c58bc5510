"""The first operation that differs on the way to a loss, or back from it, and each side's line.

Values are matched by content, so two scripts may reach the same one in any way, and that is no difference.
"""

from collections.abc import Callable, Hashable
from difflib import SequenceMatcher

from parity.compare.evidence import Evidence, Row, Sides, SourceLine, Who, found
from parity.trace.operations import Backward, Operation

_LOOKAHEAD = 200
"""Operations that are lined up, from the first that differs."""
_MOST_SWAPPED = 3


def _place(operation: Operation, side: Who) -> str:
    """Its line, and whose that is unless the file's name says so."""
    if operation.where is None:
        return str(side)
    file = operation.where.rpartition(":")[0].rpartition("/")[2]
    whose = [] if file == side.label else [f"in {side}"]
    whose += [f"from {operation.via}"] if operation.via else []
    return f"{operation.where} ({', '.join(whose)})" if whose else operation.where


def _lines(*shown: tuple[Operation | None, Who]) -> list[SourceLine]:
    return [SourceLine(side.label, each.where, each.source) for each, side in shown if each and each.where]


def other_arguments(mine: Operation, theirs: Operation) -> list[Row]:
    """One script may name an argument that the other gives by place."""
    a, b = mine.settings, theirs.settings
    rows: list[Row] = [
        [f"{mine.name}: {f'argument {key}' if key.isdigit() else key}", a[key], b[key]]
        for key in a
        if a[key] != b.get(key, a[key])
    ]
    rest = [{key: text for key, text in x.items() if key not in y and text != "None"} for x, y in ((a, b), (b, a))]
    if sorted(rest[0].values()) != sorted(rest[1].values()):
        shown = (", ".join(text if key.isdigit() else f"{key}={text}" for key, text in each.items()) for each in rest)
        rows.append([f"{mine.name}: arguments", *(text or "none" for text in shown)])
    return rows


def one_sided(pattern: str, both: tuple[Operation | None, Operation | None], has: int, sides: Sides) -> Evidence:
    """Its side is the one that has the operation."""
    x = both[has]
    assert x
    seen = found("operation", pattern, x=x, at_x=_place(x, sides[has]), other=sides[1 - has], side=sides[has])
    return seen.but(lines=_lines(*zip(both, sides, strict=True)))


def two_sided(pattern: str, x: Operation, y: Operation, sides: Sides) -> Evidence:
    seen = found("operation", pattern, x=x, y=y, at_x=_place(x, sides[0]), at_y=_place(y, sides[1]))
    return seen.but(lines=_lines((x, sides[0]), (y, sides[1])))


def _values(graph: Backward) -> set[str]:
    return {digest for each in graph.operations for digest in (*each.made, *(digest for _, digest in each.given))}


def _behind(graph: Backward, roots: list[int], shared: set[str]) -> list[Operation]:
    """The operations that lead to `roots`, as far back as values that are `shared`."""
    behind = {root for root in roots if not shared.issuperset(graph.operations[root].made)}
    for place in range(max(behind, default=-1), -1, -1):
        if place in behind:
            each = graph.operations[place]
            links = zip(each.given, each.parents, strict=True)
            behind.update(parent for (_, digest), parent in links if parent is not None and digest not in shared)
    return [graph.operations[place] for place in sorted(behind)]


def _computes(operation: Operation) -> bool:
    """Not if it only views or copies."""
    return operation.made[:1] != [digest for _, digest in operation.given[:1]]


def _name(operation: Operation) -> str:
    return operation.name.rstrip("_")


def _first_edit(mine: list[Operation], theirs: list[Operation], key: Callable[[Operation], Hashable]) -> str:
    """What must first be done to turn one list into the other, in difflib's terms."""
    matcher = SequenceMatcher(None, list(map(key, mine)), list(map(key, theirs)), autojunk=False)
    return matcher.get_opcodes()[0][0]


def _shaped_by(operation: Operation, place: int, graph: Backward) -> Operation | None:
    parent = operation.parents[place]
    return None if parent is None or _computes(graph.operations[parent]) else graph.operations[parent]


def _other_shapes(
    both: tuple[Operation, Operation], graphs: tuple[Backward, Backward], sides: Sides
) -> Evidence | None:
    x, y = both
    places = [place for place, (mine, theirs) in enumerate(zip(x.shapes, y.shapes, strict=False)) if mine != theirs]
    if x.given != y.given or not places:
        return None
    rows: list[Row] = [[f"{x.name}: shapes", *(" and ".join(map(str, each.shapes)) for each in both)]]
    shown = [
        (each, side)
        for operation, graph, side in zip(both, graphs, sides, strict=True)
        for each in (_shaped_by(operation, places[0], graph), operation)
    ]
    return two_sided("shapes", x, y, sides).but(rows=rows, lines=list(dict.fromkeys(_lines(*shown))))


def _swapped(mine: list[Operation], theirs: list[Operation]) -> bool:
    """Whether both begin with the same few operations, in another order."""
    names = [[_name(each) for each in side[:_MOST_SWAPPED]] for side in (mine, theirs)]
    counts = range(2, min(map(len, names)) + 1)
    return len(mine) == len(theirs) and any(sorted(names[0][:count]) == sorted(names[1][:count]) for count in counts)


def _extra(both: tuple[Operation, Operation], has: int, graphs: tuple[Backward, Backward], sides: Sides) -> Evidence:
    operation, parent = both[has], next(iter(both[has].parents), None)
    twins = (
        each for each in graphs[1 - has].operations if each.name == operation.name and each.given == operation.given
    )
    if idle := next((each for each in twins if not _computes(each)), None):  # Such as dropout that is switched off.
        return _alike(*((idle, operation) if has else (operation, idle)), sides)
    first = None if parent is None else graphs[has].operations[parent]
    if first and _name(first) == _name(operation) and first.settings == operation.settings and first.where:
        shown = list(dict.fromkeys(_lines((first, sides[has]), (operation, sides[has]))))
        return one_sided("twice", both, has, sides).but(first=first, lines=shown)
    return one_sided("extra", both, has, sides)


def _alike(x: Operation, y: Operation, sides: Sides) -> Evidence:
    if rows := other_arguments(x, y):
        return two_sided("arguments", x, y, sides).but(rows=rows)
    if odd := [
        name for name, digest in (*x.given, *y.given) if ((name, digest) in x.given) != ((name, digest) in y.given)
    ]:
        return two_sided("operand", x, y, sides).but(argument=odd[0])
    return two_sided("result", x, y, sides)


def first_value(a: Backward, b: Backward, sides: Sides, from_outputs: bool) -> Evidence | None:
    graphs, values = (a, b), (_values(b), _values(a))
    odd: list[list[Operation]] = [[], []]
    for roots in ([a.outputs, b.outputs], [a.losses, b.losses])[not from_outputs :]:
        if all(roots) and not any(odd):
            behind = map(_behind, graphs, roots, values)
            odd = [list(filter(_computes, each))[:_LOOKAHEAD] for each in behind]
    if not any(odd):
        return None
    # A side with no value of its own stops where the other goes on.
    x, y = (
        each[0] if each else graph.operations[(graph.losses or graph.outputs)[0]]
        for each, graph in zip(odd, graphs, strict=True)
    )
    same_name = all(odd) and _name(x) == _name(y)
    tag = _first_edit(odd[0], odd[1], _name)
    if tag == "equal" or (same_name and (x.given == y.given or len(odd[0]) == len(odd[1]))):
        return _other_shapes((x, y), graphs, sides) or _alike(x, y, sides)
    if _swapped(*odd):
        return two_sided("order", x, y, sides)
    if tag == "replace":
        return two_sided("other", x, y, sides)
    return _extra((x, y), int(tag == "insert"), graphs, sides)


def first_count(a: Backward, b: Backward, sides: Sides) -> Evidence | None:
    """Among operations that keep running statistics."""
    mine, theirs = ({str(each.made): each for each in graph.operations if each.keeps_count} for graph in (a, b))
    pairs = ((mine[made], theirs[made]) for made in mine if made in theirs)
    return next((_alike(x, y, sides) for x, y in pairs if other_arguments(x, y)), None)


def _counterpart(operation: Operation, graph: Backward) -> Operation | None:
    return next((each for each in graph.operations if each.made == operation.made), None)


def _only_here(graph: Backward, other: Backward, marked: Callable[[Operation], object]) -> Operation | None:
    """The first marked operation behind the loss whose result the other side has, unmarked."""
    mine, theirs = (filter(marked, _behind(each, each.losses, set())) for each in (graph, other))
    known, values = {digest for each in theirs for digest in each.made}, _values(other)
    return next((each for each in mine if known.isdisjoint(each.made) and values.issuperset(each.made)), None)


def first_backward(a: Backward, b: Backward, sides: Sides) -> Evidence | None:
    tests: dict[str, Callable[[Operation], object]] = {
        "own-backward": lambda each: each.custom or each.name == "register_hook",
        "cuts-the-gradient": lambda each: each.cut,
    }
    for pattern, marked in tests.items():
        for has, (graph, other) in enumerate(((a, b), (b, a))):
            if x := _only_here(graph, other, marked):
                both = x, _counterpart(x, other)
                return one_sided(pattern, both[::-1] if has else both, has, sides)
    if bool(a.hooks) != bool(b.hooks):
        hook = (a.hooks or b.hooks)[0]
        return one_sided("own-backward", (None, hook) if b.hooks else (hook, None), bool(b.hooks), sides)
    known = {each.gradient for each in b.operations}
    for x in sorted(a.operations, key=lambda each: each.reached):
        if x.gradient and x.gradient not in known and (y := _counterpart(x, b)):
            return two_sided("gradient", x, y, sides)
    return None


def first_draw(a: Backward, b: Backward, sides: Sides) -> Evidence | None:
    def key(operation: Operation) -> Hashable:
        return operation.name, operation.settings["shape"]

    same = next((n for n, (x, y) in enumerate(zip(a.draws, b.draws, strict=False)) if key(x) != key(y)), None)
    mine, theirs = (each.draws[min(len(a.draws), len(b.draws)) if same is None else same :] for each in (a, b))
    if not (mine or theirs):
        return None
    if sorted(map(str, map(key, mine))) == sorted(map(str, map(key, theirs))):
        return two_sided("draw-order", mine[0], theirs[0], sides)
    tag = _first_edit(mine[:_LOOKAHEAD], theirs[:_LOOKAHEAD], key)
    has = int(tag == "insert" or (tag == "replace" and len(theirs) >= len(mine)))
    return one_sided("extra-draw", (None, theirs[0]) if has else (mine[0], None), has, sides)
