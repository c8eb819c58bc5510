"""Each tensor's digest and sketch, by the scheme that this process records in."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ...trace.format import Summary, hexed
from . import folding, hashing
from .digests import (
    PROBE_ELEMENTS,
    Unreadable,
    count_rows,
    digests,
    has_sparse_rows,
    is_plain,
    plain,
    row_digests,
    sampled,
)
from .transfers import Later, now


class Scheme:
    name = "xxh3"

    @property
    def folds(self) -> bool:
        return self.name == "folded"


SCHEME = Scheme()


def _readable(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor if is_plain(tensor) or has_sparse_rows(tensor) else plain(tensor) for tensor in tensors]


def summarise_later(tensors: Sequence[torch.Tensor], digest: bool = True) -> Later[list[Summary]]:
    tensors = _readable(tensors)
    with torch._C._DisableAutocast():
        return folding.summarise(tensors, digest) if SCHEME.folds else now(hashing.summarise(tensors, digest))


def summarise(tensors: Sequence[torch.Tensor], digest: bool = True) -> list[Summary]:
    return summarise_later(tensors, digest)()


def digests_later(tensors: Sequence[torch.Tensor]) -> Later[list[int]]:
    """Those that `summarise` gives."""
    if not SCHEME.folds:
        return now(digests(tensors))
    found = folding.summarise(_readable(tensors), sketch=False)
    return lambda: [digest for digest, _ in found()]


def probe(tensors: Sequence[torch.Tensor]) -> Later[str | None]:
    """Of the first elements of each tensor, in any order."""
    if not SCHEME.folds:
        return now(sampled(tensors))
    try:
        found = digests_later([plain(t).view(-1)[:PROBE_ELEMENTS] for t in tensors if t.layout is torch.strided])
    except Unreadable:
        return now(None)
    return lambda: hexed(sum(found()))


def stays(tensor: torch.Tensor) -> bool:
    """Whether a plain output is too wide to bring to the host, as a language model's logits are."""
    return SCHEME.folds and tensor.is_floating_point() and tensor.numel() >= PROBE_ELEMENTS * count_rows(tensor)


def output_rows(tensor: torch.Tensor) -> list[int]:
    return digests_later(tensor.view(count_rows(tensor), -1).unbind())() if stays(tensor) else row_digests(tensor)
