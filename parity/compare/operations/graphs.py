"""The first operation that differs on the way to a loss, or back from it.

Values are matched by content, so two scripts may reach the same one in any way, and that is no difference.
"""

from collections.abc import Callable, Hashable
from difflib import SequenceMatcher

from parity.compare.evidence import Evidence, Row
from parity.compare.operations import patterns
from parity.compare.operations.patterns import Sides, lines, other_arguments
from parity.trace.operations import Backward, Operation

_LOOKAHEAD = 200
"""Operations that are lined up, from the first that differs."""
_MOST_SWAPPED = 3


def _values(graph: Backward) -> set[str]:
    return {digest for each in graph.operations for digest in (*each.made, *(digest for _, digest in each.given))}


def _behind(graph: Backward, roots: list[int], shared: set[str]) -> list[Operation]:
    """The operations that lead to `roots`, as far back as values that are `shared`."""
    found = {root for root in roots if not shared.issuperset(graph.operations[root].made)}
    for place in range(max(found, default=-1), -1, -1):
        if place in found:
            each = graph.operations[place]
            links = zip(each.given, each.parents, strict=True)
            found.update(parent for (_, digest), parent in links if parent is not None and digest not in shared)
    return [graph.operations[place] for place in sorted(found)]


def _computes(operation: Operation) -> bool:
    """Not if it only views or copies."""
    return operation.made[:1] != [digest for _, digest in operation.given[:1]]


def _one_sided(
    kind: type[patterns.OneSided], both: tuple[Operation | None, Operation | None], has: int, sides: Sides
) -> Evidence:
    operation = both[has]
    assert operation
    return kind(operation, sides[1 - has], side=sides[has], lines=lines(*zip(both, sides, strict=True)))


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
    return patterns.OtherShapes(both, rows=rows, lines=list(dict.fromkeys(lines(*shown))))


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
        shown = list(dict.fromkeys(lines((first, sides[has]), (operation, sides[has]))))
        return patterns.DoneTwice(operation, sides[1 - has], first, side=sides[has], lines=shown)
    return _one_sided(patterns.ExtraOperation, both, has, sides)


def _alike(x: Operation, y: Operation, sides: Sides) -> Evidence:
    shown = lines((x, sides[0]), (y, sides[1]))
    if rows := other_arguments(x, y):
        return patterns.OtherArguments((x, y), rows=rows, lines=shown)
    if odd := [
        name for name, digest in (*x.given, *y.given) if ((name, digest) in x.given) != ((name, digest) in y.given)
    ]:
        return patterns.OtherOperand((x, y), odd[0], lines=shown)
    return patterns.OtherResult((x, y), lines=shown)


def first_value(a: Backward, b: Backward, sides: Sides, from_outputs: bool) -> Evidence | None:
    graphs, values = (a, b), (_values(b), _values(a))
    odd: list[list[Operation]] = [[], []]
    for roots in ([a.outputs, b.outputs], [a.losses, b.losses])[not from_outputs :]:
        if all(roots) and not any(odd):
            found = map(_behind, graphs, roots, values)
            odd = [list(filter(_computes, each))[:_LOOKAHEAD] for each in found]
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
        return patterns.OtherOrder((x, y), lines=lines((x, sides[0]), (y, sides[1])))
    if tag == "replace":
        return patterns.OtherOperation((x, y), lines=lines((x, sides[0]), (y, sides[1])))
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
    tests: dict[type[patterns.OneSided], Callable[[Operation], object]] = {
        patterns.OwnBackward: lambda each: each.custom or each.name == "register_hook",
        patterns.CutsTheGradient: lambda each: each.cut,
    }
    for kind, marked in tests.items():
        for has, (graph, other) in enumerate(((a, b), (b, a))):
            if found := _only_here(graph, other, marked):
                both = found, _counterpart(found, other)
                return _one_sided(kind, both[::-1] if has else both, has, sides)
    if bool(a.hooks) != bool(b.hooks):
        hook = (a.hooks or b.hooks)[0]
        return _one_sided(patterns.OwnBackward, (None, hook) if b.hooks else (hook, None), bool(b.hooks), sides)
    known = {each.gradient for each in b.operations}
    for x in sorted(a.operations, key=lambda each: each.reached):
        if x.gradient and x.gradient not in known and (y := _counterpart(x, b)):
            return patterns.OtherGradientThrough((x, y), lines=lines((x, sides[0]), (y, sides[1])))
    return None


def first_draw(a: Backward, b: Backward, sides: Sides) -> Evidence | None:
    def key(operation: Operation) -> Hashable:
        return operation.name, operation.settings["shape"]

    same = next((n for n, (x, y) in enumerate(zip(a.draws, b.draws, strict=False)) if key(x) != key(y)), None)
    mine, theirs = (each.draws[min(len(a.draws), len(b.draws)) if same is None else same :] for each in (a, b))
    if not (mine or theirs):
        return None
    if sorted(map(str, map(key, mine))) == sorted(map(str, map(key, theirs))):
        return patterns.OtherDrawOrder((mine[0], theirs[0]), lines=lines((mine[0], sides[0]), (theirs[0], sides[1])))
    tag = _first_edit(mine[:_LOOKAHEAD], theirs[:_LOOKAHEAD], key)
    has = int(tag == "insert" or (tag == "replace" and len(theirs) >= len(mine)))
    return _one_sided(patterns.ExtraDraw, (None, theirs[0]) if has else (mine[0], None), has, sides)
