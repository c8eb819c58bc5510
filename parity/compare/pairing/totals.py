"""An evaluation summed over ranks, so that it does not matter which rank took which example."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from parity.trace.format import MASK, total
from parity.trace.schema import Evaluation, Output

CALL = "the call"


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
            parts[0], _sum(part.sum for part in parts), rows, elements, ties, given.get(CALL, 0), keys, signed, keyed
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
