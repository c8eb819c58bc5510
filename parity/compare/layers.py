"""Names the first layer that differs, from reruns that kept a digest for each module at one update."""

from parity.compare.numbers import apart, relative
from parity.compare.result import Finding
from parity.trace.format import Record
from parity.trace.reader import Trace

Row = list  # [name, class, input digest, output digest, sketch]


def _rows(trace: Trace, finding: Finding, way: str) -> list[Row]:
    part = trace.ranks.get(finding.rank, ())
    update: Record = next((r for r in part if r["kind"] == "update" and r["update"] == finding.update), {})
    layers = [micro.get("detail", {}).get("layers", {}) for micro in update.get("micro", ())]
    return [row for entry in layers for row in entry.get(way, ()) if row[3]]


def _counterpart(row: Row, place: int, others: list[Row]) -> Row | None:
    """The other run's layer of the same name, or else the one at the same place."""
    named = [
        other
        for other in others[max(0, place - 64) :]
        if f".{other[0]}".endswith(f".{row[0]}") or f".{row[0]}".endswith(f".{other[0]}")
    ]
    same_input = [other for other in others if row[2] and other[2] == row[2]]
    candidates = [other for other in named if other in same_input] or named or same_input or others[place : place + 1]
    return candidates[0] if candidates else None


def name_layer(finding: Finding, a: Trace, b: Trace) -> None:
    """Add the layer to `finding`, whose cause is `forward` or `gradient`."""
    way = "forward" if finding.cause == "forward" else "backward"
    mine, theirs = _rows(a, finding, way), _rows(b, finding, way)
    # By content, so that layers which only one script wraps in a module of their own do not put the two out of step.
    produced = {digest for row in theirs for digest in row[2:4]}
    place = next((place for place, row in enumerate(mine) if row[3] not in produced), None)
    if not mine or not theirs:
        return
    if place is None:
        if way == "backward":
            finding.evidence += (
                " The gradient at every layer's output agrees, so it arises at the weights, or between ranks."
            )
        return
    row, made = mine[place], {digest for row in mine for digest in row[2:4]}
    other = _counterpart(row, place, [other for other in theirs if other[3] not in made])
    size = f" {apart(relative(row[4], other[4]))}" if other else ""
    before = f"{mine[place - 1][0]}" if place else None
    if way == "backward":
        agrees = f"agrees at the output of {before}, and " if before else ""
        finding.evidence += f" Going backward, the gradient {agrees}first differs at the output of {row[0]} ({row[1]})."
    else:
        finding.evidence += f" The first layer that differs is {row[0]} ({row[1]}): its outputs differ{size}."
        if row[2] and row[2] not in produced and before:
            finding.evidence += f" Its input differs already, so the change lies in the code between {before} and it."
        if other and other[1] != row[1]:
            finding.values.insert(0, ["layer", f"{row[0]} ({row[1]})", f"{other[0]} ({other[1]})"])
    finding.subject = row[0]
