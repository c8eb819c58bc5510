"""Sketches: a tensor's norm and a few fixed projections. The gap between two estimates the tensors' distance.

A tensor is cut into rows of WIDTH. Those are summed with signed weights, a last short one as it is, and then projected.
--equivalent takes count sketches, which are fine enough to tell rounding from a fault, and add up over shards.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from ...trace.format import BUCKETS, FEATURES, PROJECTIONS
from ..devices import matmul_precision, where_it_widens
from .shards import Piece
from .tensors import Later, count_rows, flat_part
from .transfers import later

WIDTH = 4096
_WIDTH = 4093
"""A prime, so that a tensor's own rows never line up with these."""
_PADDED, _ROWS = 4096, 64


class Sums:
    """What sketches are summed in."""

    dtype = torch.float32
    """float64 in a portable baseline's widened run, or other kernels would round the sketches apart."""


SUMS = Sums()


@functools.lru_cache(maxsize=256)
def fixed_weights(count: int, salt: int, device: torch.device) -> torch.Tensor:
    """Fixed signed numbers of about unit size, from integer arithmetic so that every machine gets the same."""
    prime = 2_147_483_647
    mixed = (torch.arange(count, device="cpu") * 48_271 + 7919 * salt + 12_345) % prime
    for _ in range(3):
        mixed = (mixed * mixed % prime * 1_103_515_245 + mixed) % prime
    return ((mixed % 2 * 2 - 1) * (mixed // 2 % 1024 + 512) / 1065).float().to(device)


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`to` takes microseconds even where it has nothing to do."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def product(values: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """`values @ weights` in whole float32, though the script may allow TF32 or bfloat16 in matrix products."""
    weights = _cast(weights, values.dtype)
    if values.is_cpu and matmul_precision() == "highest":
        return values @ weights
    if weights.dim() == 1:
        return (values * weights).sum(-1)
    return torch.stack([(values * column).sum(-1) for column in weights.unbind(1)], -1)


@functools.lru_cache(maxsize=256)
def projections_for(width: int, device: torch.device) -> torch.Tensor:
    return fixed_weights(WIDTH * PROJECTIONS, 2, device).view(WIDTH, PROJECTIONS)[:width]


def as_floats(values: torch.Tensor) -> torch.Tensor:
    return _cast(torch.view_as_real(values) if values.is_complex() else values, SUMS.dtype)


def _row_block(tensor: torch.Tensor, first: int, rows: int, length: int, at_once: int) -> torch.Tensor:
    """The measures of some rows of that length. One that is longer than `at_once` comes alone, and in parts."""
    signs = fixed_weights(1 << (length // WIDTH).bit_length(), 1, tensor.device)
    squares: Any = 0
    summed: Any = 0
    for start in range(0, length or 1, at_once):
        part = flat_part(tensor, first * length + start, (first + rows - 1) * length + min(start + at_once, length))
        part = part.view(rows, len(part) // rows).to(SUMS.dtype).clamp(-1e30, 1e30).asinh_()
        squares = squares + torch.linalg.vector_norm(part, dim=1, keepdim=True).square_()
        if length > WIDTH:
            part = torch.nn.functional.pad(part, (0, -part.shape[1] % WIDTH)).view(rows, -1, WIDTH)
            part = product(part.transpose(1, 2), signs[start // WIDTH :][: part.shape[1]])
        summed = summed + part
    return torch.cat([squares, product(summed, projections_for(min(WIDTH, length), tensor.device))], 1)


def row_measures(tensor: torch.Tensor) -> Later[list[list[float]]]:
    """For each row of a dense tensor: its sum of squares, and its projections.

    Values are compressed by asinh first, so that a mask of -1e9 or -inf does not drown the others.
    """
    count, at_once = count_rows(tensor), 1 << (22 if tensor.is_cpu else 20)
    length = tensor.numel() // count
    step = max(1, at_once // max(1, length))
    with torch._C._DisableAutocast():
        blocks = [_row_block(tensor, row, min(step, count - row), length, at_once) for row in range(0, count, step)]
    return later(torch.cat(blocks), torch.Tensor.tolist)


def _signs(count: int, salt: int, device: torch.device) -> torch.Tensor:
    return fixed_weights(1 << count.bit_length(), salt, device)[:count].sign().double()


def count_sketch(own: torch.Tensor, piece: Piece | None) -> torch.Tensor:
    """Of a plain tensor, in float64: its sum of squares, then signed sums of elements by place in the whole."""
    own = where_it_widens(own)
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
        parts = rows.split(max(1, (1 << 22) // width))
        wide = rows.dtype is torch.float64
        found = torch.cat([part @ weights.double() if wide else product(part.float(), weights) for part in parts])
    return where_it_widens(found).double()
