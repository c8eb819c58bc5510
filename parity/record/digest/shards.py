"""Which part of a sharded tensor this rank holds. Nothing here talks to another rank."""

from __future__ import annotations

import functools
import itertools
import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ...trace.format import spans

Spans = tuple[tuple[int, int], ...]


class Piece(NamedTuple):
    whole: tuple[int, ...]
    spans: tuple[Spans, ...]
    """The indices held in each dimension, or with `flat` in the flattened tensor."""
    flat: bool = False
    addend: int = 0
    addends: int = 1
    """Where several ranks hold terms of a sum: which one this is, and of how many."""
    weight: float = 1.0
    """What this term counts for in the whole."""

    @staticmethod
    def along(own: tuple[int, ...], dim: int, size: int, held: list[list[int]]) -> Piece:
        """For a tensor of shape `own` that holds these spans of one dimension."""
        whole, cut = (*own[:dim], size, *own[dim + 1 :]), tuple((start, stop) for start, stop in held)
        return Piece(whole, tuple(cut if place == dim else ((0, each),) for place, each in enumerate(whole)))

    @property
    def name(self) -> str:
        """The same on ranks that hold copies of one piece."""
        ranges = ",".join("+".join(f"{start}:{stop}" for start, stop in each) or "0:0" for each in self.spans)
        return f"{'flat' if self.flat else ''}[{ranges}]" + (f" term {self.addend}" if self.addends > 1 else "")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(sum(stop - start for start, stop in each) for each in self.spans)

    def _blocks(self) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
        """Each box of the piece: where it lies in the whole, and where in the piece."""
        places = []
        for each in self.spans:
            ends = itertools.accumulate(stop - start for start, stop in each)
            places.append([(slice(a, b), slice(end - (b - a), end)) for (a, b), end in zip(each, ends)])
        for box in itertools.product(*places):
            yield tuple(outer for outer, _ in box), tuple(inner for _, inner in box)

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        whole, own = whole.reshape(-1) if self.flat else whole, whole.new_empty(self.shape)
        for outer, inner in self._blocks():
            own[inner] = whole[outer]
        return own if self.addends == 1 else own / (self.addends * self.weight)

    def add_to(self, whole: torch.Tensor, own: torch.Tensor) -> None:
        whole = whole.view(-1) if self.flat else whole
        for outer, inner in self._blocks():
            whole[outer] += own[inner] if self.weight == 1 else own[inner] * self.weight

    def flattened(self, own: torch.Tensor) -> tuple[int, torch.Tensor]:
        """This piece's share of the whole, as a run of the flattened whole, and where that starts."""
        rows = self.flat or (self.shape[1:] == self.whole[1:] and len(self.spans[:1]) == 1)
        if rows and len(self.spans[0]) == 1 and self.weight == 1:
            return self.spans[0][0][0] * (1 if self.flat else math.prod(self.whole[1:])), own.view(-1)
        whole = own.new_zeros(self.whole)
        self.add_to(whole, own)
        return 0, whole.view(-1)


def is_distributed(tensor: Any) -> bool:
    return type(tensor).__name__ == "DTensor" and hasattr(tensor, "_local_tensor")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The part that is in this process, sharing its memory."""
    if is_distributed(tensor):
        tensor = tensor._local_tensor  # type: ignore[attr-defined]
    # A functional collective returns before its values have come.
    return tensor.trigger_wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=4096)
def _piece(whole: tuple[int, ...], placements: tuple[Any, ...], sizes: tuple[int, ...], at: tuple[int, ...]) -> Piece:
    indices = [torch.arange(size, device="cpu") for size in whole]
    addend, addends, weight = 0, 1, 1.0
    for placement, ranks, place in zip(placements, sizes, at):
        if placement.is_partial():
            addend, addends = addend * ranks + place, addends * ranks
            weight /= ranks if "avg" in str(placement.reduce_op).lower() else 1
        elif not placement.is_replicate():
            # torch's own split, applied to the indices, knows every uneven and strided case.
            along = indices[placement.dim].view([-1 if dim == placement.dim else 1 for dim in range(len(whole))])
            indices[placement.dim] = placement._split_tensor(along, ranks, with_padding=False)[0][place].flatten()
    held = tuple(tuple((start, stop) for start, stop in spans(each.tolist())) for each in indices)
    return Piece(whole, held, False, addend, addends, weight)


def piece_of(tensor: Any) -> Piece | None:
    """None if this rank holds all of it."""
    if not is_distributed(tensor):
        return None
    mesh = tensor.device_mesh
    piece = _piece(tuple(tensor.shape), tuple(tensor.placements), tuple(mesh.shape), tuple(mesh.get_coordinate()))
    return None if piece.shape == piece.whole and piece.addends == 1 else piece


def splits_layers(model: torch.nn.Module) -> bool:
    """Whether it is tensor parallel, so that ranks are meant to work on the same examples."""
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    managed = {id(p) for inner in model.modules() if isinstance(inner, sharded) for p in inner.parameters()}
    parameters: list[Any] = [p for p in model.parameters() if is_distributed(p)]
    # fully_shard splits along the last dimension of its own mesh, and puts a tensor-parallel one after that.
    return any(id(p) not in managed or any(hasattr(each, "dim") for each in p.placements[:-1]) for p in parameters)
