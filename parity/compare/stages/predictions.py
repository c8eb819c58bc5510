"""An evaluation's outputs: whether each belongs to the same example, and is the same or close.

They are summed over ranks, so that it does not matter which rank took which example.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from parity.compare.context import Context
from parity.compare.evidence import Evidence, found
from parity.compare.sketches import relative
from parity.console import some
from parity.trace.format import MASK, total
from parity.trace.schema import Evaluation, Output

_CALL = "the call"


def _sum(digests: Iterable[str]) -> int:
    return sum(int(digest, 16) for digest in digests) & MASK


def _by_name(tables: Iterable[dict[str, str]]) -> dict[str, int]:
    sums: Counter[str] = Counter()
    for table in tables:
        sums.update({name: int(digest, 16) for name, digest in table.items()})
    return {name: value & MASK for name, value in sums.items()}


@dataclass
class Tied:
    """One output, over all ranks."""

    first: Output
    sum: int
    rows: int
    elements: int
    ties: dict[int, set[int]]
    """For the digest of each input, that of its rows joined to this output's."""
    calls: int
    keys: int
    signed: list[float] | None
    keyed: list[float] | None

    @classmethod
    def of(cls, parts: list[Output]) -> "Tied":
        given, joined = (_by_name({name: tie[n] for name, tie in part.ties.items()} for part in parts) for n in (0, 1))
        ties: dict[int, set[int]] = {}
        for name, digest in given.items():
            ties.setdefault(digest, set()).add(joined[name])
        rows, signed, keyed = sum(part.rows for part in parts), None, None
        if all(part.signed and part.keyed for part in parts):
            keyed = total(part.keyed for part in parts if part.keyed)
            norm, *sums = total(part.signed for part in parts if part.signed)
            # Errors that lean one way add up over rows, so this only bounds the distance from below.
            signed = [norm, *(value / math.sqrt(rows or 1) for value in sums)]
        elements, keys = sum(part.elements for part in parts), _sum(part.keys for part in parts)
        return cls(
            parts[0], _sum(part.sum for part in parts), rows, elements, ties, given.get(_CALL, 0), keys, signed, keyed
        )


class Totals:
    def __init__(self, records: list[Evaluation]) -> None:
        self.calls = sum(record.calls for record in records)
        self.examples = sum(record.examples for record in records)
        self.count = self.examples or sum(record.rows for record in records)
        self.example_sum = _sum(record.example_sum for record in records)
        self.call_sum = _sum(record.call_sum for record in records)
        # Each field's digest, whatever it is called.
        self.data = set(_by_name(record.data for record in records).values())
        self.inputs = set(_by_name(record.inputs for record in records).values())
        self.outputs = set(_by_name(record.outputs for record in records).values())
        self.scalars = set(_by_name(record.scalars for record in records).values())
        self.last_of = _by_name(record.last for record in records)
        self.last = set(self.last_of.values())
        self.parts = _by_name(record.parts for record in records)
        self.models = {model for record in records for model in record.models}
        self.in_train_mode = any(record.modes.dropout_on + record.modes.norm_on for record in records)
        self.autocast = next((record.autocast for record in records), None) or "off"
        self.sketch = total(record.sketch for record in records)
        grouped: dict[tuple[str, str, bool], list[Output]] = {}
        for output in (output for record in records for output in record.tied):
            grouped.setdefault((output.model, output.name, output.python), []).append(output)
        self.tied = {key: Tied.of(parts) for key, parts in grouped.items()}

    def last_by_parts(self, called: set[str]) -> int:
        """The last layers' digest, with each model taken apart that holds one of `called`."""
        opened = {key.partition(":")[0] for key in self.parts if key.partition(":")[2] in called}
        whole = sum(digest for model, digest in self.last_of.items() if model not in opened)
        return (whole + sum(digest for key, digest in self.parts.items() if key.partition(":")[0] in opened)) & MASK


def _called(output: Tied) -> str:
    name = output.first.name
    return {"0": "output", "last": "last layer's output"}.get(name, f"output {name}")


def _misplaced(mine: Tied, theirs: Tied) -> bool:
    return any(joined.isdisjoint(theirs.ties.get(given, joined)) for given, joined in mine.ties.items())


def _distance(mine: Tied, theirs: Tied) -> float:
    return relative(mine.signed, theirs.signed) if mine.signed and theirs.signed else 0.0


def _returns_rows(side: Totals) -> bool:
    return any(not output.first.scalar and output.first.name != "last" for output in side.tied.values())


def _pairs(a: Totals, b: Totals, context: Context) -> Iterator[tuple[Tied, Tied]]:
    """By name where the models' outputs have the same names, and otherwise by value and then by size."""
    mine, theirs = dict(a.tied), dict(b.tied)
    if a.models == b.models and all(map(_returns_rows, (a, b))):
        # Inside a model, the rows may rightly be in another order.
        mine, theirs = ({key: x for key, x in side.items() if x.first.name != "last"} for side in (mine, theirs))
    for key in list(mine) if mine.keys() == theirs.keys() else ():
        if (mine[key].rows, mine[key].first.floating) == (theirs[key].rows, theirs[key].first.floating):
            yield mine.pop(key), theirs.pop(key)
    for key, x in list(mine.items()):
        equal = [other for other, y in theirs.items() if x.sum == y.sum]
        if equal:
            yield mine.pop(key), theirs.pop(min(equal, key=lambda other: _misplaced(x, theirs[other])))
    for key, x in list(mine.items()):
        alike = [
            other
            for other, y in theirs.items()
            if (x.first.python, x.first.scalar) == (y.first.python, y.first.scalar)
            and (x.elements == y.elements or other == key)
            and (a.models == b.models or (context.tolerance and x.keyed and y.keyed))
        ]
        if alike:
            yield mine.pop(key), theirs.pop(min(alike, key=lambda other: _distance(x, theirs[other])))
    for side, alone in zip(context.sides, (mine, theirs), strict=True):
        if alone and a.models == b.models:
            context.leave(f"the evaluation's {some(list(map(_called, alone.values())))}, which only {side} has")


def _difference(mine: Tied, theirs: Tied, context: Context) -> Evidence | None:
    seen = found("evaluation", "outputs", same_batches=True, subject=_called(theirs))
    if mine.sum == theirs.sum:
        return seen.but(pattern="misplaced") if _misplaced(mine, theirs) else None
    if mine.first.scalar and mine.calls != theirs.calls:
        context.leave("the evaluation's figures for whole batches, since the runs batch it differently")
        return None
    if not (mine.first.floating and theirs.first.floating):
        return seen
    x, y = (mine.keyed, theirs.keyed) if mine.keys == theirs.keys else (mine.signed, theirs.signed)
    if not (x and y):
        context.leave("the order of the evaluation's outputs, since it runs in train mode with gradients on")
        return None if context.tolerance else seen
    if not context.close(x, y, mine.elements):
        return seen.but(distance=relative(x, y))
    if mine.keys != theirs.keys:
        context.leave("the order of the evaluation's outputs, since the models' inputs are not the same bits")
    return None


def predictions(a: Totals, b: Totals, context: Context) -> tuple[Evidence | None, int]:
    """The surest difference, and how many outputs could be compared."""
    compared = [_difference(mine, theirs, context) for mine, theirs in _pairs(a, b, context)]
    surest = max(filter(None, compared), key=lambda e: math.inf if e.distance is None else e.distance, default=None)
    return surest, len(compared)
