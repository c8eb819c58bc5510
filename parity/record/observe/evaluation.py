"""Sums up the forward passes that no backward pass came through.

Digests are added over examples, so the totals do not depend on how examples fall to batches or to ranks.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from ...trace.format import Record, hexed, pack_digests, total
from ..digest.digests import combine
from ..digest.fields import Field
from .calls import Call, Modes, describe_modes
from .outputs import Output, example_keys

_MAX_FIELDS, _MAX_LISTED_CALLS = 32, 1 << 20


class Evaluation:
    def __init__(self, list_batches: bool = False, list_calls: bool = False) -> None:
        self.calls = self.examples = self.example_sum = self.call_sum = 0
        self.sums: dict[str, Counter[str]] = {
            kind: Counter() for kind in ("data", "inputs", "outputs", "scalars", "last")
        }
        self.sketch = total([])
        self.modes = Modes()
        self.autocast: str | None = None
        self.models: set[str] = set()
        self.batches: list[Record] | None = [] if list_batches else None
        self._calls: list[int] | None = [] if list_calls else None
        self._layers: list[Any] = []
        self._first_rows = 0
        self._outputs: dict[tuple[str, str, bool], Output] = {}
        self._parts: Counter[str] = Counter()
        self._keys: tuple[int, list[int]] = 0, []

    def _tie(self, call: Call, model: str) -> None:
        inputs = call.inputs + [field for field in call.python_inputs if not field.scalar]
        # A later call for the same batch may be given an earlier one's outputs, which are no sure key.
        if not call.turn or call.turn != self._keys[0]:
            self._keys = call.turn if call.batches else 0, example_keys(inputs)
        last = [call.last] if call.last and call.last not in call.outputs else []
        for python, fields in ((False, last + call.outputs), (True, call.python_outputs)):
            for field in fields:
                key = model, field.name, python
                if key not in self._outputs and len(self._outputs) < _MAX_FIELDS:
                    self._outputs[key] = Output(model, field, python)
                if key in self._outputs:
                    self._outputs[key].add(field, inputs, self._keys[1])
        for part, field in call.parts:
            self._parts[f"{model}:{hexed(part)[:6]}"] += sum(field.rows)

    def _add(self, kind: str, key: str, field: Field) -> None:
        sums = self.sums[kind]
        sums[key if key in sums or len(sums) < _MAX_FIELDS else "the rest"] += sum(field.rows)

    def add(self, call: Call) -> None:
        model = hexed(call.model.signature)[:6]
        self.calls += 1
        self.models.add(model)
        for batch in call.batches:
            self.examples += len(batch.indices or batch.examples)
            self.example_sum += sum(combine(example) for example in batch.examples)
            for field in batch.fields:
                self._add("data", field.name, field)
            if self.batches is not None:
                self.batches.append(batch.describe())
        for field in call.inputs:
            self._add("inputs", f"{model}:{field.name}", field)
        for field in call.outputs:
            self._add("scalars" if field.scalar else "outputs", f"{model}:{field.name}", field)
        if call.last:
            self._add("last", model, call.last)
        self._tie(call, model)
        if self._calls is not None and len(self._calls) < _MAX_LISTED_CALLS:
            self._calls.append(combine(*(field.digest for field in call.outputs + call.python_outputs)))
            self._layers += call.layers.get("forward", [])
        self._first_rows += len(call.inputs[0].rows) if call.inputs else 0
        self.call_sum += combine(*sorted(field.digest for field in call.inputs))
        self.sketch = total([self.sketch, *call.sketches])
        self.modes.counts |= call.modes.counts
        self.autocast = self.autocast or call.autocast

    def describe(self) -> Record:
        record: Record = {
            "calls": self.calls,
            "examples": self.examples,
            "rows": self._first_rows,
            "example_sum": hexed(self.example_sum),
            "call_sum": hexed(self.call_sum),
            "models": sorted(self.models),
            "modes": describe_modes([self.modes], {}),
            "autocast": self.autocast,
            "sketch": self.sketch,
            "tied": [output.describe() for output in self._outputs.values()],
            "parts": {key: hexed(value) for key, value in self._parts.items()},
        }
        record.update({kind: {key: hexed(value) for key, value in sums.items()} for kind, sums in self.sums.items()})
        if self._calls is not None:
            record["detail"] = {"calls": pack_digests(self._calls), "layers": {"forward": self._layers}}
        elif self.batches is not None:
            record["detail"] = {"batches": self.batches}
        return record
