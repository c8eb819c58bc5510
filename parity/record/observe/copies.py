"""Copies of the weights that no optimizer trains, such as a moving average or a target network.

One may be in any container, and never be called or saved. So it is known by its values: it lies near a weight.
"""

from __future__ import annotations

import gc
import math
import weakref
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch

from ...trace.format import hexed, pack_digests, rounded
from ..digest.fields import readable
from ..digest.shards import local
from ..digest.summaries import summarise
from ..digest.tensors import Unreadable, digests, evenly_spaced, is_transformed, plain
from .entries import Entry
from .registry import TensorRegistry

Sample = list[float]
"""Not a tensor, which the next search would find."""

_KINDS = {torch.Tensor, torch.nn.Parameter}
_LEAST_ELEMENTS, _SAMPLE, _NEAR = 8, 64, 0.5


def live_tensors(shapes: Container[torch.Size]) -> Iterator[torch.Tensor]:
    for item in [item for item in gc.get_objects() if type(item) in _KINDS]:
        if item.is_meta or item.layout != torch.strided or item.is_nested or is_transformed(item):
            continue
        # FSDP frees the memory of the tensors that it gathers, and keeps views that autograd refuses to look at.
        computed = (item.requires_grad and item._is_view()) or item.grad_fn is not None
        if item.shape in shapes and not computed and item.untyped_storage().size():
            yield item


def sample(tensor: torch.Tensor) -> Sample:
    values: Sample = evenly_spaced(tensor, _SAMPLE).flatten().float().nan_to_num(0, 0, 0).tolist()
    return values


def is_whole(entry: Entry) -> bool:
    try:
        return entry.piece() is None and plain(entry.tensor).is_floating_point()
    except Unreadable:
        return False


def _remoteness(copy: Sample, start: Sample, now: Sample) -> float:
    """From the line that joins a weight's first value to its last, along which an average lags.

    It is taken against the weight's spread, so that no tensor of ones passes for a copy of a norm's scale.
    """
    length = math.dist(start, now)
    along = (math.dist(copy, start) ** 2 - math.dist(copy, now) ** 2) / (2 * length**2) + 0.5 if length else 0.0
    share = min(max(along, 0.0), 1.0)
    weight = [first + share * (last - first) for first, last in zip(start, now)]
    spread = math.dist(weight, [sum(weight) / len(weight)] * len(weight))
    return math.dist(copy, weight) / spread if spread else math.inf


def _places(tensors: Iterable[torch.Tensor | None]) -> set[int]:
    found = (local(tensor) for tensor in tensors if tensor is not None)
    return {each.data_ptr() for each in found if type(each) in _KINDS and each.layout == torch.strided}


class Copies:
    def __init__(self) -> None:
        self.made: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        """Every parameter, as it is made."""
        self.due = True
        self.starts: dict[Entry, Sample] = {}

    def note_starts(self, entries: list[Entry]) -> None:
        self.starts.update({e: sample(e.tensor) for e in entries if e.kind == "parameter" and is_whole(e)})

    def describe(self, registry: TensorRegistry, trained: list[Entry]) -> str:
        """The parameters that mirror the trained ones, for a resumed run to be held against."""
        self.due = False
        models, shapes = {entry.model for entry in trained}, {entry.tensor.shape for entry in trained}
        own = {id(entry.tensor) for entry in registry.entries if entry.model in models}
        others = [
            each for key, each in list(self.made.items()) if key not in own and not torch.nn.parameter.is_lazy(each)
        ]
        return pack_digests(digests([each for _, each in readable(("", t) for t in others if t.shape in shapes)]))

    def near(self, trained: list[Entry]) -> Iterator[tuple[Entry, torch.Tensor]]:
        """Each with the weight that it is nearest to. It searches all of Python's objects."""
        weights: dict[torch.Size, list[tuple[Entry, Sample]]] = {}
        for entry in trained:
            if entry.holder and entry in self.starts and entry.tensor.numel() >= _LEAST_ELEMENTS and is_whole(entry):
                weights.setdefault(entry.tensor.shape, []).append((entry, sample(entry.tensor)))
        if not weights:
            return
        own = _places(each for e in trained if e.holder for each in (e.tensor, e.grad, e.working_copy))
        for tensor in live_tensors(weights):
            if tensor.is_floating_point() and tensor.data_ptr() not in own:
                values, candidates = sample(tensor), weights[tensor.shape]
                remoteness = {entry: _remoteness(values, self.starts[entry], now) for entry, now in candidates}
                if remoteness[nearest := min(remoteness, key=remoteness.__getitem__)] < _NEAR:
                    yield nearest, tensor

    def at_exit(self, trained: list[Entry], compared: Iterable[torch.Tensor]) -> list[list[Any]]:
        """Those that have values of their own, and are not among the `compared`: a number, digest and sketch each."""
        known = _places(compared)
        copies = [(entry, tensor) for entry, tensor in self.near(trained) if tensor.data_ptr() not in known]
        found = {}
        for (entry, tensor), (digest, sketch) in zip(copies, summarise([tensor for _, tensor in copies])):
            start = torch.tensor(self.starts[entry], device="cpu")
            # A cast, or a file that was loaded, may have another dtype than the weight.
            moments = (evenly_spaced(entry.tensor, _SAMPLE), start)
            if all(sample(each.to(tensor.dtype)) != sample(tensor) for each in moments):
                found[entry.number, hexed(digest)] = rounded(sketch)
        return [[*key, sketch] for key, sketch in sorted(found.items())]
