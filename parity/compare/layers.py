"""Names the first layer that differs, from reruns that kept a digest for each module at one update."""

from parity.compare.closeness import apart, relative
from parity.compare.evidence import Evidence, Found, Row, Who
from parity.trace.format import MAX_LAYERS
from parity.trace.reader import Trace
from parity.trace.schema import Evaluation, EvaluationDetail, Layer, Update


class ForwardLayer(Evidence):
    kind: str
    code_after: str | None
    """The layer before it, if the change lies in the code between the two."""

    def sentence(self, a: Who, b: Who) -> str:
        size = "" if self.distance is None else f" {apart(self.distance)}"
        text = f"The first layer that differs is {self.subject} ({self.kind}): its outputs differ{size}."
        if self.code_after:
            text += f" Its input differs already, so the change lies in the code between {self.code_after} and it."
        return text


class BackwardLayer(Evidence):
    kind: str = ""
    agrees_at: str | None = None

    def sentence(self, a: Who, b: Who) -> str:
        if self.subject is None:
            return "The gradient at every layer's output agrees, so it arises at the weights, or between ranks."
        agrees = f"agrees at the output of {self.agrees_at}, and " if self.agrees_at else ""
        return f"Going backward, the gradient {agrees}first differs at the output of {self.subject} ({self.kind})."


def _predictions(trace: Trace) -> list[EvaluationDetail]:
    records = next(iter(trace.ranks.values()), ())
    return [record.detail for record in records if isinstance(record, Evaluation) and record.detail]


def first_other_call(a: Trace, b: Trace) -> int:
    """From 1, among the calls of scripts that only predict."""
    mine, theirs = ([digest for detail in _predictions(trace) for digest in detail.call_digests()] for trace in (a, b))
    return next((number for number, (x, y) in enumerate(zip(mine, theirs, strict=False), 1) if x != y), 1)


def _layers(trace: Trace, found: Found) -> list[Layer]:
    if not found.update:
        return [row for detail in _predictions(trace) for row in detail.layers.forward if row.made]
    updates = (record for record in trace.ranks.get(found.rank, ()) if isinstance(record, Update))
    micros = next((update.micro for update in updates if update.update == found.update), [])
    kept = [micro.detail.layers for micro in micros if micro.detail]
    rows = (row for layers in kept for row in (layers.forward if found.cause == "forward" else layers.backward))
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


def first_layer(found: Found, a: Trace, b: Trace) -> Evidence | None:
    """For a finding whose cause is `forward` or `gradient`."""
    mine, theirs = _layers(a, found), _layers(b, found)
    if not mine or not theirs or (max(len(mine), len(theirs)) >= MAX_LAYERS and len(mine) != len(theirs)):
        return None
    # By content, so that layers which only one script wraps in a module of their own do not put the two out of step.
    made, produced = ({digest for row in rows for digest in (row.given, row.made)} for rows in (mine, theirs))
    place = next((place for place, row in enumerate(mine) if row.made not in produced), None)
    if place is None:
        return BackwardLayer() if found.cause == "gradient" else None
    row, before = mine[place], mine[place - 1].name if place else None
    if found.cause == "gradient":
        return BackwardLayer(row.kind, before, subject=row.name)
    other = _counterpart(row, place, [other for other in theirs if other.made not in made])
    rows: list[Row] = []
    if other and other.kind != row.kind:
        rows.append(["layer", f"{row.name} ({row.kind})", f"{other.name} ({other.kind})"])
    distance = relative(row.sketch, other.sketch) if other and row.sketch and other.sketch else None
    code_after = before if row.given and row.given not in produced else None
    return ForwardLayer(row.kind, code_after, subject=row.name, rows=rows, distance=distance)
