"""Copies of the weights that no optimizer trains, such as a moving average or a target network.

One may be in any container, and never be called or saved. So it is known by its values: it lies near a weight.
"""

from __future__ import annotations

import gc
import math
import weakref
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator

import torch

from ...trace.format import Record, hexed, pack_digests, rounded
from ..digest.fields import readable
from ..digest.shards import local
from ..digest.summaries import digests_later, summarise
from ..digest.tensors import Unreadable, dense, digests, evenly_spaced, is_transformed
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


def _is_floating(entry: Entry) -> bool:
    try:
        return dense(entry.tensor).is_floating_point()
    except Unreadable:
        return False


def is_whole(entry: Entry) -> bool:
    return _is_floating(entry) and entry.piece() is None


def _matrix(samples: list[Sample]) -> torch.Tensor:
    return torch.tensor(samples, dtype=torch.float64, device="cpu")


def _remoteness(copy: torch.Tensor, starts: torch.Tensor, moves: torch.Tensor) -> torch.Tensor:
    """From the line that joins each weight's first value to its last, along which an average lags.

    It is taken against the weight's spread, so that no tensor of ones passes for a copy of a norm's scale.
    """
    shares = (((copy - starts) * moves).sum(1) / moves.square().sum(1)).nan_to_num(0).clamp(0, 1)
    weights = starts + shares[:, None] * moves
    spreads = (weights - weights.mean(1, keepdim=True)).norm(dim=1)
    return ((copy - weights).norm(dim=1) / spreads).nan_to_num(math.inf)


def _places(tensors: Iterable[torch.Tensor | None]) -> set[int]:
    found = (local(tensor) for tensor in tensors if tensor is not None)
    return {each.data_ptr() for each in found if type(each) in _KINDS and each.layout == torch.strided}


def _by_shape(entries: list[Entry]) -> dict[torch.Size, list[Entry]]:
    """Of this rank's part. A few elements would lie near a weight by chance."""
    found: dict[torch.Size, list[Entry]] = {}
    for entry in entries:
        if (own := local(entry.tensor)).numel() >= _LEAST_ELEMENTS:
            found.setdefault(own.shape, []).append(entry)
    return found


class Copies:
    def __init__(self) -> None:
        self.made: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        """Every parameter, as it is made."""
        self.due = True
        self.stepped: set[Entry] = set()
        self._starts: dict[Entry, Sample] = {}

    def note_starts(self, entries: list[Entry]) -> None:
        self._starts.update({e: sample(e.tensor) for e in entries if e.kind == "parameter" and _is_floating(e)})

    def describe(self, registry: TensorRegistry, trained: list[Entry]) -> str:
        """The parameters that mirror the trained ones, for a resumed run to be held against."""
        self.due = False
        models, shapes = {entry.model for entry in trained}, {entry.tensor.shape for entry in trained}
        own = {id(entry.tensor) for entry in registry.entries if entry.model in models}
        others = [
            each for key, each in list(self.made.items()) if key not in own and not torch.nn.parameter.is_lazy(each)
        ]
        return pack_digests(digests([each for _, each in readable(("", t) for t in others if t.shape in shapes)]))

    def trained(self) -> list[Entry]:
        return [entry for entry in self._starts if entry in self.stepped and entry.holder]

    def search(self, trained: list[Entry], known: Container[int] = ()) -> Iterator[tuple[Entry | None, torch.Tensor]]:
        """Python's other tensors of those weights' shapes, each with the weight that it lies near, if there is one."""
        weights = _by_shape(trained)
        others: dict[torch.Size, list[torch.Tensor]] = defaultdict(list)
        own = _places(each for entry in trained for each in (entry.tensor, entry.grad, entry.working_copy))
        for tensor in live_tensors(weights) if weights else ():
            if tensor.is_floating_point() and tensor.data_ptr() not in own and tensor.data_ptr() not in known:
                others[tensor.shape].append(tensor)
        for shape, tensors in others.items():
            starts = _matrix([self._starts[entry] for entry in weights[shape]])
            moves = _matrix([sample(entry.tensor) for entry in weights[shape]]) - starts
            for tensor in tensors:
                least, nearest = _remoteness(_matrix([sample(tensor)]), starts, moves).min(0)
                yield weights[shape][int(nearest)] if least < _NEAR else None, tensor

    def _is_a_cast(self, entry: Entry, tensor: torch.Tensor) -> bool:
        """Of its first values or its last, as a file that was loaded or is to be saved holds."""
        moments = (evenly_spaced(entry.tensor, _SAMPLE), torch.tensor(self._starts[entry], device="cpu"))
        return any(sample(each.to(tensor.dtype)) == sample(tensor) for each in moments)

    def at_exit(self, compared: Iterable[torch.Tensor]) -> Record:
        """Those that have values of their own, and are not among the `compared`. See `EndDetail`."""
        trained = self.trained()
        found = list(self.search(trained, _places(compared)))
        near = [(entry, tensor) for entry, tensor in found if entry and not self._is_a_cast(entry, tensor)]
        far = [tensor for entry, tensor in found if not entry]
        summaries = zip(near, summarise([tensor for _, tensor in near]))
        copies = {(entry.number, hexed(digest)): rounded(sketch) for (entry, _), (digest, sketch) in summaries}
        record: Record = {"copies": [[*key, sketch] for key, sketch in sorted(copies.items())]} if copies else {}
        if far and {tensor.shape for tensor in (*far, *(each for _, each in near))} == _by_shape(trained).keys():
            record["lookalikes"] = hexed(sum(set(digests_later(far)())))
        return record
