"""The graphs of operations that reruns note: how one operation is told, and how two graphs' values are lined up."""

from bisect import bisect_left, bisect_right

from msgspec.structs import replace

from parity.compare.evidence import Evidence, Row, Sides, SourceLine, Who, found
from parity.compare.sketches import relative
from parity.trace.operations import Graph, Operation

RESULT_DTYPE = "dtype of the result"
_MOST_CANDIDATES = 64


def _place(operation: Operation, side: Who) -> str:
    """Its line, and whose that is unless the file's name says so."""
    if operation.where is None:
        return str(side)
    file = operation.where.rpartition(":")[0].rpartition("/")[2]
    whose = [] if side.label.startswith(file) else [f"in {side}"]
    whose += ["during backward"] if operation.in_backward else []
    whose += [f"from {operation.via}"] if operation.via else []
    return f"{operation.where} ({', '.join(whose)})" if whose else operation.where


def source_lines(*shown: tuple[Operation | None, Who]) -> list[SourceLine]:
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
    if mine.dtype != theirs.dtype and mine.dtype and theirs.dtype:
        rows.append([f"{mine.name}: {RESULT_DTYPE}", mine.dtype, theirs.dtype])
    return rows


def one_sided(pattern: str, both: tuple[Operation | None, Operation | None], has: int, sides: Sides) -> Evidence:
    """Its side is the one that has the operation."""
    x = both[has]
    assert x
    seen = found("operation", pattern, x=x, at_x=_place(x, sides[has]), other=sides[1 - has], side=sides[has])
    return seen.but(lines=source_lines(*zip(both, sides, strict=True)))


def two_sided(pattern: str, x: Operation, y: Operation, sides: Sides) -> Evidence:
    at_x, at_y = _place(x, sides[0]), _place(y, sides[1])
    if at_x == at_y:
        at_x, at_y = f"{at_x} in {sides[0]}", f"the same line in {sides[1]}"
    seen = found("operation", pattern, x=x, y=y, at_x=at_x, at_y=at_y)
    return seen.but(lines=source_lines((x, sides[0]), (y, sides[1])))


def last_writers(subject: str, x: Operation | None, y: Operation | None, sides: Sides) -> Evidence:
    places = [each and _place(each, side) for each, side in zip((x, y), sides, strict=True)]
    rows = other_arguments(x, y) if x and y and x.name == y.name else []
    seen = found("writer", "last", x=x, y=y, at_x=places[0], at_y=places[1], carried=False, other_seeds=False)
    return seen.but(subject=subject, rows=rows, lines=source_lines((x, sides[0]), (y, sides[1])))


def rounded_to(a: Graph, b: Graph, tolerance: float) -> Graph:
    """`b`, with the digest of each value that lies within the tolerance of one of `a`'s replaced by that one's."""
    if not tolerance:
        return b
    by_norm = sorted((sketch[0], digest) for digest, sketch in a.sketches.items() if sketch[0] > 0)
    norms, same = [norm for norm, _ in by_norm], {}
    for digest in b.sketches.keys() - a.sketches.keys():
        sketch = b.sketches[digest]
        near = by_norm[
            bisect_left(norms, sketch[0] * (1 - tolerance)) : bisect_right(norms, sketch[0] * (1 + tolerance))
        ]
        gap, other = min(
            ((relative(sketch, a.sketches[each]), each) for _, each in near[:_MOST_CANDIDATES]), default=(1.0, "")
        )
        same[digest] = other if gap <= tolerance else digest
    operations = [
        replace(
            each,
            given=[(name, same.get(digest, digest)) for name, digest in each.given],
            made=[same.get(digest, digest) for digest in each.made],
            gradient=each.gradient and same.get(each.gradient, each.gradient),
        )
        for each in b.operations
    ]
    return replace(b, operations=operations)


def first_unsteady(a: Graph, b: Graph, side: Who) -> Evidence | None:
    """In two runs of one script: the first operator, forward or backward, that makes other values from the same."""
    for x, y in (*zip(a.operations, b.operations, strict=False), *zip(a.nodes, b.nodes, strict=False)):
        if x.given and (x.name, x.node, x.given) == (y.name, y.node, y.given) and x.made != y.made:
            seen = found("operation", "unsteady", x=x, backward=x.node, at_x=_place(x, side), side=side)
            return seen.but(lines=source_lines((x, side)))
    return None
