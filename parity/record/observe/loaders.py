"""The batches that DataLoaders give out, and which of them a forward pass is using.

Frameworks fetch ahead by different amounts, so a batch belongs to the pass that uses it, not to when it came.
"""

from __future__ import annotations

import operator
import weakref
from collections import deque
from typing import Any

import torch

from ...trace.format import MASK, Record, hexed, pack_digests
from ..digest.digests import of_text
from ..digest.fields import Field, leaves, listed, readable
from .samplers import describe_pass

_MAX_WAITING = 1024
_IGNORED, _LEAST_FOR_A_SPREAD = -100, 8


def example_digests(fields: list[Field], indices: list[int] | None) -> list[int]:
    """One digest for each example, over all the fields that have a row for each."""
    count = len(indices) if indices else next((len(field.rows) for field in fields if not field.scalar), 0)
    columns = [field.rows for field in fields if len(field.rows) == count]
    if indices and columns and len(max(fields, key=lambda field: field.elements).rows) != count:
        # Packed or sequence-first inputs leave only labels, which cannot tell examples apart.
        columns.append(list(map(of_text, indices)))
    return [sum(rows) & MASK for rows in zip(*columns)]


def _numbers(indices: Any) -> list[int] | None:
    try:
        return [operator.index(index) for index in indices]
    except TypeError:  # An iterable data set has no indices, and an unbatched loader has no list of them.
        return None


def _spreads(fields: list[tuple[str, torch.Tensor]]) -> Record:
    """The mean and deviation of each field that is large enough to give no value away, to three digits."""
    large = [(name, each) for name, each in fields[:8] if each.numel() >= _LEAST_FOR_A_SPREAD and not each.is_complex()]
    return {name: [float(f"{x:.3g}") for x in torch.std_mean(each.float())[::-1]] for name, each in large}


class Batch:
    def __init__(self, source: Pass, value: Any, indices: list[int] | None, replay: Record, labels: bool) -> None:
        self.key, self.size, self.indices, self.replay = source.key, source.size, indices, replay
        self.source, self.opens = source, not source.position
        found = readable(leaves(value))
        self.fields = [Field(name, tensor) for name, tensor in found]
        counts = ((name, int((tensor == _IGNORED).sum())) for name, tensor in found if tensor.dtype == torch.int64)
        self.ignored = {name: count for name, count in counts if count}
        self.spreads = _spreads(found) if self.opens else {}
        self.examples = example_digests(self.fields, indices)
        if labels:
            classes = [field.rows for field in self.fields if not field.floating and field.elements == len(field.rows)]
            self.replay = {**replay, "labels": list(map(pack_digests, classes[:4]))}

    def describe(self) -> Record:
        record: Record = {
            "examples": len(self.indices or self.examples),
            "of": self.size,
            "fields": listed(self.fields),
        }
        if self.indices is not None:
            record["indices"] = hexed(of_text(self.indices))
        detail: Record = {"key": self.key, "indices": self.indices, "examples": pack_digests(self.examples)}
        if self.ignored:
            detail["ignored"] = self.ignored
        if self.opens:
            detail.update(opens=self.source.facts, spreads=self.spreads)
        return record | {"detail": detail | self.replay}


class Pass:
    """One iteration over a loader."""

    def __init__(self, number: int, iterator: Any, loader: Any) -> None:
        self.number, self.position, self.iterator = number, 0, weakref.ref(iterator)
        self.size = None
        if hasattr(loader.dataset, "__len__") and getattr(loader, "_dataset_kind", 0) == 0:
            self.size = len(loader.dataset)
        self.facts = describe_pass(loader, self.size)
        self.asked: deque[Any] = deque()
        """Indices that the sampler has given and the loader has yet to deliver."""
        self.waiting: deque[Batch] = deque(maxlen=_MAX_WAITING)
        self.advanced = self.cut = False

    @property
    def key(self) -> str:
        return f"{self.number}-{self.position}"

    def next_indices(self) -> list[int] | None:
        return _numbers(self.asked.popleft()) if self.asked else None

    def take(self, inputs: set[int], only_matching: bool) -> Batch | None:
        matches = [sum(field.digest in inputs for field in batch.fields) for batch in self.waiting]
        if not matches or (only_matching and not max(matches)):
            return None
        for _ in range(matches.index(max(matches))):  # The script passed over these.
            self.waiting.popleft()
        return self.waiting.popleft()


class Loaders:
    def __init__(self) -> None:
        self.count = 0
        self.recent: deque[Pass] = deque(maxlen=8)

    def begin(self, iterator: Any, loader: Any) -> Pass:
        self.count += 1
        return Pass(self.count, iterator, loader)

    def advance(self, source: Pass) -> None:
        source.advanced = True
        if source in self.recent:
            self.recent.remove(source)
        self.recent.append(source)

    def take(self, inputs: set[int]) -> list[Batch]:
        """The batches behind a call that has these inputs."""
        batches = []
        for source in self.recent:
            # An iterator that is gone was a peek at the data, unless it is the very last one used.
            if source.advanced and (source.iterator() is not None or source is self.recent[-1]):
                batches.append(source.take(inputs, only_matching=False))
            source.advanced = False
        if not any(batches) and self.recent:
            batches.append(self.recent[-1].take(inputs, only_matching=True))
        return [batch for batch in batches if batch]
