"""Sketches that are fine enough to tell rounding from a fault, and that add up over shards and micro-batches."""

from __future__ import annotations

import torch

from ...trace.format import BUCKETS, FEATURES
from .shards import Piece
from .sketches import fixed_weights, product

_WIDTH = 4093
"""A prime, so that a tensor's own rows never line up with these."""
_PADDED, _ROWS = 4096, 64


def _signs(count: int, salt: int, device: torch.device) -> torch.Tensor:
    return fixed_weights(1 << count.bit_length(), salt, device)[:count].sign().double()


def count_sketch(own: torch.Tensor, piece: Piece | None) -> torch.Tensor:
    """Of a plain tensor, in float64: its sum of squares, then signed sums of elements by place in the whole."""
    own = own.cpu() if own.is_mps else own  # It has no float64.
    start, flat = piece.flattened(own) if piece else (0, own.view(-1))
    flat = torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
    end, device = start + len(flat), flat.device
    folded = torch.zeros(_PADDED + 1, dtype=torch.float64, device=device)
    signs = _signs(end // _WIDTH + 1, 3, device)
    for first in range(start // _WIDTH * _WIDTH, end, _ROWS * _WIDTH):
        values = flat[max(0, first - start) : first + _ROWS * _WIDTH - start].double()
        folded[_PADDED] += values.dot(values)
        before = max(0, start - first)
        if before or len(values) % _WIDTH:
            values = torch.nn.functional.pad(values, (before, -(before + len(values)) % _WIDTH))
        rows = values.view(-1, _WIDTH)
        folded[:_WIDTH].addmv_(rows.t(), signs[first // _WIDTH :][: len(rows)])
    buckets = (folded[:_PADDED] * _signs(_PADDED, 4, device)).view(-1, BUCKETS).sum(0)
    return torch.cat([folded[_PADDED:], buckets])


def projected(tensor: torch.Tensor) -> torch.Tensor:
    """A few numbers for each vector along a plain tensor's last dimension."""
    rows = tensor.view(-1, tensor.shape[-1] if tensor.dim() > 1 else 1)
    width = rows.shape[1]
    weights = fixed_weights(width * FEATURES, 6, rows.device).view(width, FEATURES) / width**0.5
    with torch._C._DisableAutocast():
        found = torch.cat([product(part.float(), weights) for part in rows.split(max(1, (1 << 22) // width))])
    return (found.cpu() if found.is_mps else found).double()
