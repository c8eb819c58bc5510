"""Which values came out of the global random stream."""

from __future__ import annotations

import contextlib

import torch

from ..digest.digests import Unreadable, digests, plain


def _fingerprint(tensor: torch.Tensor) -> int | None:
    """In bfloat16, so that it outlasts a cast to that."""
    with contextlib.suppress(Unreadable):
        if tensor.is_floating_point():
            return digests([plain(tensor).bfloat16()[-1:] if tensor.dim() > 1 else plain(tensor).bfloat16()])[0]
    return None


class Draws:
    """A matrix is known by its last row, since an embedding's padding row is cleared after the draw."""

    def __init__(self) -> None:
        self._seen: set[int | None] = set()

    def add(self, tensor: torch.Tensor) -> None:
        self._seen.add(_fingerprint(tensor))

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return bool(self._seen) and (found := _fingerprint(tensor)) is not None and found in self._seen
