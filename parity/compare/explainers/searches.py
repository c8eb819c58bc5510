"""The first operation that differs on the way to a value, or back from a loss.

Values are matched by content, so two scripts may reach the same one in any way, and that is no difference.
"""

from collections.abc import Callable, Hashable
from difflib import SequenceMatcher

from parity.compare.evidence import Evidence, Row, Sides
from parity.compare.explainers.graphs import (
    RESULT_DTYPE,
    last_writers,
    one_sided,
    other_arguments,
    source_lines,
    two_sided,
)
from parity.trace.operations import Graph, Operation

_LOOKAHEAD = 200
"""Operations that are lined up, from the first that differs."""
_NEARBY = 3


def _behind(graph: Graph, roots: list[int], shared: set[str]) -> list[Operation]:
    """The operations that lead to `roots`, as far back as values that are `shared`."""
    behind = {root for root in roots if not shared.issuperset(graph.operations[root].made)}
    for place in range(max(behind, default=-1), -1, -1):
        if place in behind:
            each = graph.operations[place]
            links = zip(each.given, each.parents, strict=False)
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


def _shaped_by(operation: Operation, place: int, graph: Graph) -> Operation | None:
    parent = operation.parents[place]
    return None if parent is None or _computes(graph.operations[parent]) else graph.operations[parent]


def _other_shapes(both: tuple[Operation, Operation], graphs: tuple[Graph, Graph], sides: Sides) -> Evidence | None:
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
    return two_sided("shapes", x, y, sides).but(rows=rows, lines=list(dict.fromkeys(source_lines(*shown))))


def _extra(both: tuple[Operation, Operation], has: int, graphs: tuple[Graph, Graph], sides: Sides) -> Evidence:
    operation, parent = both[has], next(iter(both[has].parents), None)
    twins = (
        each for each in graphs[1 - has].operations if each.name == operation.name and each.given == operation.given
    )
    if idle := next((each for each in twins if not _computes(each)), None):  # Such as dropout that is switched off.
        return _alike(*((idle, operation) if has else (operation, idle)), sides)
    first = None if parent is None else graphs[has].operations[parent]
    if first and _name(first) == _name(operation) and first.settings == operation.settings and first.where:
        shown = list(dict.fromkeys(source_lines((first, sides[has]), (operation, sides[has]))))
        return one_sided("twice", both, has, sides).but(first=first, lines=shown)
    narrows = first and operation.copy and first.dtype != operation.dtype and "float16" in str(operation.dtype)
    dtypes = [first and first.dtype, operation.dtype][:: 1 if has else -1]
    return one_sided("extra", both, has, sides).but(
        rows=[[f"{operation.name}: {RESULT_DTYPE}", *dtypes]] if narrows else []
    )


def _alike(x: Operation, y: Operation, sides: Sides) -> Evidence:
    """The same call gives other results."""
    odd = [name for (name, mine), (_, theirs) in zip(x.given, y.given, strict=False) if mine != theirs]
    odd += [name for name, _ in (*x.given[len(y.given) :], *y.given[len(x.given) :])]
    swapped = bool(odd) and sorted(dict(x.given).values()) == sorted(dict(y.given).values())
    return two_sided("arguments", x, y, sides).but(rows=other_arguments(x, y), operands=odd, swapped=swapped)


def _computed(graph: Graph, operation: Operation) -> Operation:
    """What lies behind any views and copies."""
    while operation.made and not _computes(operation) and (parent := operation.parents[0]) is not None:
        operation = graph.operations[parent]
    return operation


def _walk_back(a: Graph, b: Graph, x: Operation, y: Operation, sides: Sides, after: int) -> Evidence:
    """Along operands that differ, for as long as both sides make the same calls.

    A loop repeats its calls and often its values, so only this can tell which round went wrong.
    """
    while x.update > after or not after:
        mine, theirs = (x, y) if _name(x) == _name(y) else (_computed(a, x), _computed(b, y))
        if _name(mine) != _name(theirs) or len(mine.given) != len(theirs.given) or not (mine.made and theirs.made):
            break
        seen = _other_shapes((mine, theirs), (a, b), sides) or _alike(mine, theirs, sides)
        links = zip(mine.given, theirs.given, mine.parents, theirs.parents, strict=True)
        odd = [(n, m) for own, other, n, m in links if own[1] != other[1] and n is not None and m is not None]
        if not odd or seen.facts.get("swapped"):
            return seen
        x, y = a.operations[min(odd)[0]], b.operations[min(odd)[1]]
        if len(x.made) > 1 and x.made == y.made:  # Each side takes another of its results, as of a `chunk`.
            return seen
    return last_writers("a value that leads to this", x, y, sides).but(carried=0 < x.update <= after)


def _settles(seen: Evidence) -> bool:
    """Whether the same call was given the same tensors, so that the difference arises in it."""
    return seen.cause == "operation" and (not seen.facts.get("operands") or seen.facts["swapped"])


def _first_unshared(a: Graph, b: Graph, ends: tuple[list[int], list[int]], sides: Sides) -> Evidence | None:
    graphs, behind = (a, b), map(_behind, (a, b), ends, (b.values(), a.values()))
    odd = [[each for each in side if each.made and _computes(each)][:_LOOKAHEAD] for side in behind]
    if not any(odd):
        return None
    # A side with no value of its own stops where the other goes on.
    x, y = (each[0] if each else graph.operations[end[0]] for each, graph, end in zip(odd, graphs, ends, strict=True))
    same_name = all(odd) and _name(x) == _name(y)
    tag = _first_edit(odd[0], odd[1], _name)
    if tag == "equal" or (same_name and (x.given == y.given or len(odd[0]) == len(odd[1]))):
        seen = _other_shapes((x, y), graphs, sides) or _alike(x, y, sides)
        return seen if _settles(seen) or seen.rows else _walk_back(a, b, x, y, sides, 0)
    has = int(tag == "insert")
    only_later = len(odd[0]) == len(odd[1]) and _name(odd[has][0]) in map(_name, odd[1 - has][:_NEARBY])
    if tag == "replace" or only_later:
        return two_sided("other", x, y, sides)
    user = next((each for each in odd[has] if each.given), odd[has][0])  # A constant shows where it is used.
    return _extra((x, user) if has else (user, y), has, graphs, sides)


def first_value(a: Graph, b: Graph, mine: list[int], theirs: list[int], sides: Sides, after: int) -> Evidence | None:
    """Behind the operations at those places. The second run resumes the first `after` an update, or else that is 0."""
    pairs = ((a.operations[n], b.operations[m]) for n, m in zip(mine, theirs, strict=False))
    walked = next((_walk_back(a, b, x, y, sides, after) for x, y in pairs if x.made != y.made), None)
    # Writers from other updates, as of a copy that one side refreshes, have nothing else in common to line up.
    if walked and (after or _settles(walked) or walked.facts["x"].update != walked.facts["y"].update):
        return walked
    return _first_unshared(a, b, (mine, theirs), sides) or (walked if len(mine) == len(theirs) else None)


def first_count(a: Graph, b: Graph, sides: Sides) -> Evidence | None:
    """Among operations that keep running statistics."""
    mine, theirs = ({each.made[0]: each for each in graph.operations if each.keeps_count} for graph in (a, b))
    pairs = ((mine[made], theirs[made]) for made in mine if made in theirs)
    return next((_alike(x, y, sides) for x, y in pairs if other_arguments(x, y)), None)


def _counterpart(operation: Operation, graph: Graph) -> Operation | None:
    return next((each for each in graph.operations if each.made[:1] == operation.made[:1]), None)


def _only_here(graph: Graph, other: Graph, marked: Callable[[Operation], object]) -> Operation | None:
    """The first marked operation behind the loss whose result the other side has, unmarked."""
    mine, theirs = (filter(marked, _behind(each, each.losses, set())) for each in (graph, other))
    known, values = {digest for each in theirs for digest in each.made}, other.values()
    return next((each for each in mine if known.isdisjoint(each.made) and values.issuperset(each.made)), None)


def first_backward(a: Graph, b: Graph, sides: Sides) -> Evidence | None:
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
            return _on_the_way_to_the_loss(a, b, x, y, sides)
    return None


def _users(graph: Graph, operation: Operation) -> list[int]:
    """The places of all that is computed from its result."""
    reached = {next(place for place, each in enumerate(graph.operations) if each is operation)}
    for place, each in enumerate(graph.operations):
        if not reached.isdisjoint(each.parents):
            reached.add(place)
    return [place for place in sorted(reached)[1:] if _computes(graph.operations[place])]


def _on_the_way_to_the_loss(a: Graph, b: Graph, x: Operation, y: Operation, sides: Sides) -> Evidence | None:
    """The gradient differs at these results, so the fault lies in what is done with them. Equal losses may hide it."""
    users, shared = (_users(a, x), _users(b, y)), a.values() & b.values()
    mine, theirs = (
        [place for place in places if not shared.issuperset(graph.operations[place].made)][-1:]
        for graph, places in zip((a, b), users, strict=True)
    )
    if mine and theirs:
        return first_value(a, b, mine, theirs, sides, 0)
    if not all(users):
        return None
    return two_sided("gradient", a.operations[(mine or users[0])[0]], b.operations[(theirs or users[1])[0]], sides)


def cut_by_a_collective(a: Graph, b: Graph, sides: Sides) -> Evidence | None:
    """On other ranks the values differ anyway, but those of torch.distributed's own functions carry no gradient."""
    x, y = (
        next((each for each in graph.operations if each.cut and each.name.startswith("dist.")), None)
        for graph in (a, b)
    )
    return one_sided("cuts-the-gradient", (x, y), bool(y), sides) if bool(x) != bool(y) else None


def first_draw(a: Graph, b: Graph, sides: Sides) -> Evidence | None:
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
    draw = (mine, theirs)[has][0]
    used = any((each.name, each.where) == (draw.name, draw.where) for each in (a, b)[has].operations)
    return one_sided("extra-draw", (None, draw) if has else (draw, None), has, sides).but(used=used)
