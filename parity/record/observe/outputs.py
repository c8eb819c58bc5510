"""One output of an evaluation, summed over examples, with each row tied to the example that gave it."""

from __future__ import annotations

import math

from ...trace.format import MASK, PROJECTIONS, Record, hexed, rounded
from ..digest.digests import combine
from ..digest.fields import Field

_MAX_TIES = 4


def _spread(keys: list[int], count: int) -> list[int]:
    """A key for each of `count` rows, where each example has as many rows as the next. Empty if they do not fit."""
    if not keys or count % len(keys):
        return []
    each = count // len(keys)
    return keys if each == 1 else [combine(key, place) for key in keys for place in range(each)]


def example_keys(inputs: list[Field]) -> list[int]:
    """From the largest inputs, so that labels which only one script gives its model do not count."""
    largest = max(inputs, key=lambda field: field.elements, default=None)
    columns = [field.rows for field in inputs if largest and field.layout == largest.layout]
    return [sum(rows) & MASK for rows in zip(*columns)]


class Output:
    def __init__(self, model: str, field: Field, python: bool) -> None:
        self.facts = {"model": model, "name": field.name, "python": python, "scalar": field.scalar}
        self.floating = field.floating
        self.total = self.rows = self.elements = self.keys = 0
        self.ties: dict[str, list[int]] = {}
        self.measured = True
        self.squares, self.signed, self.keyed = 0.0, [0.0] * PROJECTIONS, [0.0] * PROJECTIONS

    def _tie(self, name: str, keys: list[int], rows: list[int]) -> None:
        if keys and (name in self.ties or len(self.ties) <= _MAX_TIES):
            tie = self.ties.setdefault(name, [0, 0])
            tie[0] += sum(keys)
            tie[1] += sum(map(combine, keys, rows))

    def add(self, field: Field, inputs: list[Field], keys: list[int]) -> None:
        count = len(field.rows)
        self.floating = self.floating and field.floating
        self.total += sum(field.rows)
        self.rows, self.elements = self.rows + count, self.elements + field.elements
        call = combine(*sorted(given.digest for given in inputs))
        self._tie("the call", [call], [field.digest])
        for given in inputs[:_MAX_TIES]:
            self._tie(given.name, _spread(given.rows, count), field.rows)
        if field.measures is None:
            self.measured = False
            return
        keys = _spread(keys, len(field.measures)) or _spread([call], len(field.measures))
        for key, (square, *projections) in zip(keys, field.measures):
            mixed = combine(key)
            self.keys, self.squares = self.keys + mixed, self.squares + square
            for place, value in enumerate(projections):
                weight = ((mixed >> 16 * place & 0xFFFF) / 0x7FFF - 1) * math.sqrt(3)
                self.signed[place] += value
                self.keyed[place] += value * weight

    def describe(self) -> Record:
        record = {**self.facts, "floating": self.floating, "rows": self.rows, "elements": self.elements}
        record.update(sum=hexed(self.total), ties={name: list(map(hexed, tie)) for name, tie in self.ties.items()})
        if self.measured and self.floating:
            norm = math.sqrt(self.squares)
            record.update(
                keys=hexed(self.keys), signed=rounded([norm, *self.signed]), keyed=rounded([norm, *self.keyed])
            )
        return record
