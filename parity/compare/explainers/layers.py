"""Names the first layer that differs, from reruns that kept a digest for each module at one update."""

from parity.compare.evidence import Evidence, Row, found
from parity.compare.sketches import relative
from parity.trace.format import MAX_LAYERS
from parity.trace.reader import Trace
from parity.trace.schema import Evaluation, EvaluationDetail, Layer, Update


def _predictions(trace: Trace) -> list[EvaluationDetail]:
    records = next(iter(trace.ranks.values()), ())
    return [record.detail for record in records if isinstance(record, Evaluation) and record.detail]


def first_other_call(a: Trace, b: Trace) -> int:
    """From 1, among the calls of scripts that only predict."""
    mine, theirs = ([digest for detail in _predictions(trace) for digest in detail.call_digests()] for trace in (a, b))
    return next((number for number, (x, y) in enumerate(zip(mine, theirs, strict=False), 1) if x != y), 1)


def _layers(trace: Trace, seen: Evidence) -> list[Layer]:
    if not seen.update:
        return [row for detail in _predictions(trace) for row in detail.layers.forward if row.made]
    updates = (record for record in trace.ranks.get(seen.rank, ()) if isinstance(record, Update))
    micros = next((update.micro for update in updates if update.update == seen.update), [])
    kept = [micro.detail.layers for micro in micros if micro.detail]
    rows = (row for layers in kept for row in (layers.forward if seen.cause == "forward" else layers.backward))
    return [row for row in rows if row.made]


def _counterpart(row: Layer, place: int, others: list[Layer]) -> Layer | None:
    """The other run's layer of the same name, or else the one at the same place."""
    named = [
        other
        for other in others[max(0, place - 64) :]
        if f".{other.name}".endswith(f".{row.name}") or f".{row.name}".endswith(f".{other.name}")
    ]
    same_input = [other for other in others if row.given and other.given == row.given]
    candidates = [other for other in named if other in same_input] or named or same_input or others[place : place + 1]
    return candidates[0] if candidates else None


def first_layer(seen: Evidence, a: Trace, b: Trace) -> Evidence | None:
    """For a finding whose cause is `forward` or `gradient`."""
    mine, theirs = _layers(a, seen), _layers(b, seen)
    if not mine or not theirs or (max(len(mine), len(theirs)) >= MAX_LAYERS and len(mine) != len(theirs)):
        return None
    # By content, so that layers which only one script wraps in a module of their own do not put the two out of step.
    made, produced = ({digest for row in rows for digest in (row.given, row.made)} for rows in (mine, theirs))
    place = next((place for place, row in enumerate(mine) if row.made not in produced), None)
    if place is None:
        return None
    row, before = mine[place], mine[place - 1].name if place else None
    if seen.cause == "gradient":
        return found("layer", "backward", kind=row.kind, agrees_at=before, subject=row.name)
    other = _counterpart(row, place, [other for other in theirs if other.made not in made])
    rows: list[Row] = []
    if other and other.kind != row.kind:
        rows.append(["layer", f"{row.name} ({row.kind})", f"{other.name} ({other.kind})"])
    distance = relative(row.sketch, other.sketch) if other and row.sketch and other.sketch else None
    code_after = before if row.given and row.given not in produced else None
    return found(
        "layer", "forward", kind=row.kind, code_after=code_after, subject=row.name, rows=rows, distance=distance
    )
