"""Sorts forward passes into training and evaluation, which shows only afterwards, and sums up the evaluation.

Digests are added over examples, so the totals do not depend on how examples fall to batches or to ranks.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import Any, Callable

from torch.nn.modules.batchnorm import _BatchNorm

from ...trace.format import MASK, PROJECTIONS, Record, combine, hexed, pack_digests, rounded, total
from ..digest.fields import FieldDigest
from .calls import Call, TrainFlags, describe_modes
from .loaders import LoaderPass

_MAX_TIES = 4
_MAX_FIELDS, _MAX_LISTED_CALLS = 32, 1 << 20
_MAX_LOADERS = 8
# Passes without gradients wait this long to show whether they were part of a training step, as a teacher's are.
_LOOKBACK = 16
_SPENT_LOOKBACK = 512
"""The same for those whose graphs are gone, as in an evaluation without no_grad."""


def _spread(keys: list[int], count: int) -> list[int]:
    """A key for each of `count` rows, where each example has as many rows as the next. Empty if they do not fit."""
    if not keys or count % len(keys):
        return []
    each = count // len(keys)
    return keys if each == 1 else [combine(key, place) for key in keys for place in range(each)]


def _example_keys(inputs: list[FieldDigest]) -> list[int]:
    """From the largest inputs, so that labels which only one script gives its model do not count."""
    largest = max(inputs, key=lambda field: field.elements, default=None)
    columns = [field.rows for field in inputs if largest and field.layout == largest.layout]
    return [sum(rows) & MASK for rows in zip(*columns)]


class OutputSums:
    """One output, summed over examples, with each row tied to the example that gave it."""

    def __init__(self, model: str, field: FieldDigest, python: bool) -> None:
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

    def add(self, field: FieldDigest, inputs: list[FieldDigest], keys: list[int]) -> None:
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


class EvaluationSums:
    """The forward passes that no backward pass came through."""

    def __init__(self, list_batches: bool = False, list_calls: bool = False) -> None:
        self.calls = self.examples = self.example_sum = self.call_sum = 0
        self.sums: dict[str, Counter[str]] = {
            kind: Counter() for kind in ("data", "inputs", "outputs", "scalars", "last")
        }
        self.sketch = total([])
        self.modes = TrainFlags()
        self.autocast: str | None = None
        self.models: set[str] = set()
        self.batches: list[Record] | None = [] if list_batches else None
        self._calls: list[int] | None = [] if list_calls else None
        self._layers: list[Any] = []
        self._first_rows = 0
        self._outputs: dict[tuple[str, str, bool], OutputSums] = {}
        self._parts: Counter[str] = Counter()
        self._keys: tuple[int, list[int]] = 0, []

    def _tie(self, call: Call, model: str) -> None:
        inputs = call.inputs + [field for field in call.python_inputs if not field.scalar]
        # A later call for the same batch may be given an earlier one's outputs, which are no sure key.
        if not call.turn or call.turn != self._keys[0]:
            self._keys = call.turn if call.batches else 0, _example_keys(inputs)
        last = [call.last] if call.last and call.last not in call.outputs else []
        for python, fields in ((False, last + call.outputs), (True, call.python_outputs)):
            for field in fields:
                key = model, field.name, python
                if key not in self._outputs and len(self._outputs) < _MAX_FIELDS:
                    self._outputs[key] = OutputSums(model, field, python)
                if key in self._outputs:
                    self._outputs[key].add(field, inputs, self._keys[1])
        for part, field in call.parts:
            self._parts[f"{model}:{hexed(part)[:6]}"] += sum(field.rows)

    def _add(self, kind: str, key: str, field: FieldDigest) -> None:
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
            self._layers += call.layer_rows("forward")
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


class EvaluatedLoaders:
    """Passes over loaders whose batches were only evaluated. One of a training set's size may be refreshing a norm."""

    def __init__(self) -> None:
        self.training: dict[int | None, str | None] = {}
        """The size of each data set that is trained on, and where its loader is used."""
        self.gathers: set[str] = set()
        """Accelerate's ways of gathering that the script has used."""
        self._by_size: dict[int | None, Record] = {}

    def trained(self, calls: list[Call]) -> None:
        self.training.update({batch.size: batch.source.facts["where"] for call in calls for batch in call.batches})

    def evaluated(self, call: Call) -> None:
        for batch in call.batches[:1]:
            if batch.size in self._by_size or len(self._by_size) < _MAX_LOADERS:
                record = self._by_size.setdefault(batch.size, self._blank(batch.source))
                record["batches"] += 1
                inputs = {field.digest for field in call.inputs}
                if call.model.trained_on and not call.grad and any(field.digest in inputs for field in batch.fields):
                    functional = call.drew and call.model.drops_in_eval
                    record["with_dropout"] += bool(call.modes.counts["dropout on"] or functional)
                    record["with_statistics"] += bool(call.modes.counts["norm on"] and _keeps_statistics(call))

    def _blank(self, source: LoaderPass) -> Record:
        facts = {"of": source.size, "where": source.facts["where"], "padded": source.facts.get("padded", 0)}
        facts["by_accelerate"] = source.facts.get("sharded") == ["BatchSamplerShard"]
        return facts | {"batches": 0, "with_dropout": 0, "with_statistics": 0}

    def describe(self) -> list[Record]:
        found = [record for size, record in self._by_size.items() if size not in self.training]
        # gather_for_metrics drops the examples that Accelerate repeats to fill the last batch, and gather does not.
        counted = self.gathers == {"gather"}
        return [record | {"padded": 0} if record["by_accelerate"] and not counted else record for record in found]


def _keeps_statistics(call: Call) -> bool:
    module = call.model.module()
    norms = (each for each in (module.modules() if module is not None else ()) if isinstance(each, _BatchNorm))
    return any(norm.track_running_stats for norm in norms)


class Passes:
    def __init__(self, list_batches: bool, list_calls: bool, like_format_1: bool) -> None:
        self._like_format_1 = like_format_1
        self.pending: list[Call] = []
        self.aside = EvaluationSums()
        """The calls on other threads than the one that trains."""
        self.loaders = EvaluatedLoaders()
        self._lists = list_batches, list_calls
        self._evaluation = EvaluationSums(*self._lists)
        self.on_evaluated: Callable[[Call], None] = lambda call: None

    def _evaluated(self, call: Call) -> None:
        self.on_evaluated(call)
        self._evaluation.add(call)
        self.loaders.evaluated(call)

    def add(self, call: Call) -> None:
        self.pending.append(call)
        if len(self.pending) > _LOOKBACK and not self.pending[-_LOOKBACK - 1].grad:
            self._evaluated(self.pending.pop(-_LOOKBACK - 1))
        if (
            not self._like_format_1
            and len(self.pending) > _SPENT_LOOKBACK
            and self.pending[-_SPENT_LOOKBACK - 1].is_spent
        ):
            self._evaluated(self.pending.pop(-_SPENT_LOOKBACK - 1))

    def behind_backward(self, until: int) -> list[Call]:
        """Takes out the calls that a backward pass had come through by then, with those that fed them."""
        used = [call for call in self.pending if call.reached and call.reached[0] < until]
        models = {call.model for call in used}
        calls: list[Call] = []
        rest: list[Call] = []
        for call in self.pending:
            helper = call not in used and not any(map(call.model.holds, models)) and call.shares_data_with(used)
            helper = helper and (self._like_format_1 or not call.has_other_batch_than(used))
            (calls if call in used or helper else rest).append(call)
        # A later pass with gradients may still get its own backward pass. The others were evaluation.
        later = self.pending[self.pending.index(used[-1]) :] if used else self.pending
        self.pending = [call for call in rest if call.grad and call in later]
        for call in rest:
            if call not in self.pending:
                self._evaluated(call)
        self.loaders.trained(calls)
        return calls

    def flush(self) -> None:
        for call in self.pending:
            self._evaluated(call)
        self.pending = []

    def take_evaluation(self) -> Record | None:
        if not self._evaluation.calls:
            return None
        evaluation, self._evaluation = self._evaluation, EvaluationSums(*self._lists)
        return evaluation.describe()
