"""The few numbers that are kept of a value."""

from __future__ import annotations

import contextlib
import functools

import torch

from ..devices import where_it_widens
from ..digest.shards import local

_PROJECTIONS = 4
_MOST_AT_ONCE = 1 << 18
_MASKED = 1e8
"""Code masks with -inf, with a type's least number or with -1e9, and means the same."""
_FINFO = torch.finfo


def storage(tensor: torch.Tensor) -> int:
    """0 for a tensor that has no memory of its own to read."""
    with contextlib.suppress(RuntimeError, NotImplementedError):
        return 0 if tensor.is_meta else int(local(tensor).untyped_storage().data_ptr())
    return 0


def epsilon(dtype: torch.dtype) -> float:
    """0 where it rounds no more than a widened run does."""
    narrow = (dtype.is_floating_point or dtype.is_complex) and dtype not in (torch.float64, torch.complex128)
    return float(_FINFO(dtype).eps) if narrow else 0.0


def real(tensor: torch.Tensor) -> torch.Tensor:
    tensor = where_it_widens(local(tensor).detach())
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


@functools.lru_cache(maxsize=16)
def _directions(seed: int, width: int, device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.rand(width, _PROJECTIONS, generator=generator, dtype=torch.float64, device="cpu")
    return ((drawn - 0.5) * 12**0.5).to(device)


def unmasked(values: torch.Tensor) -> torch.Tensor:
    return values.where(values.abs() < _MASKED, 0)


def as_a_mask(values: torch.Tensor) -> torch.Tensor:
    """A mask reads alike in either sense, and as flags or as something to add. Anything else is left as it is."""
    if values.is_floating_point():
        masked = values <= -_MASKED
        values = masked if masked.any() and (masked | (values == 0)).all() else values
    return values != values.reshape(-1)[:1] if values.dtype is torch.bool else values


def _compressed(values: torch.Tensor) -> torch.Tensor:
    """Large values still count, in logarithms, and no longer drown the others."""
    size = values.abs().clamp(max=_FINFO(torch.float32).max)
    return values.where(~(size > 1e4), values.sign() * (1e4 + (size / 1e4).log()))


def sums(rows: torch.Tensor, output: bool = False) -> list[list[float]]:
    """For each row: the sum of |x|, the sum and the norm, which ignore order, and four projections, which do not."""
    width = min(rows.shape[1], _MOST_AT_ONCE // _PROJECTIONS) or 1
    found = []
    for block in rows.split(_MOST_AT_ONCE // width):
        total = torch.zeros(len(block), 3 + _PROJECTIONS, dtype=torch.float64, device=rows.device)
        for number, part in enumerate(block.split(width, 1)):
            part = part.double()
            size = part.abs().sum(1)
            if not float(size.sum()) < 1e4 and not float(part.abs().max()) < 1e4:
                part = _compressed(part) if output else unmasked(part)
                size = part.abs().sum(1)
            plain = torch.stack([size, part.sum(1), torch.linalg.vector_norm(part, 2, 1).square()], 1)
            # The parts of a long row share their directions, each with a factor of its own.
            factors = _directions(1, -(-rows.shape[1] // width), part.device)[number] if number else 1
            total += torch.cat([plain, part @ _directions(0, part.shape[1], part.device) * factors], 1)
        total[:, 2].sqrt_()
        found += total.tolist()
    return found


def along_axes(weight: torch.Tensor) -> list[list[float]]:
    """The sum of |x| of each row, and of each column. Fusing, splitting or permuting a weight keeps one of the two.

    They are rounded to float32, so that the order of adding does not show.
    """
    weight = real(weight).squeeze()
    if weight.dim() < 2:
        return [weight.reshape(-1).float().abs().tolist()]
    blocks = weight.split(max(1, _MOST_AT_ONCE * len(weight) // max(1, weight.numel())))
    rows: list[float] = []
    columns: list[float] = []
    # No tensor outlives its block. Small ones between the freed blocks would keep all of those from the system.
    across = torch.zeros(weight.shape[1], dtype=torch.float64, device=weight.device)
    for block in blocks:
        block = block.double().abs()
        rows += (block.sum(-1) if block.dim() == 3 else block.flatten(1).sum(1)).flatten().float().tolist()
        if block.dim() == 3:  # A stack of matrices.
            columns += block.sum(1).flatten().float().tolist()
        else:
            across += block.reshape(len(block), len(across), -1).sum((0, 2))
    return [rows, columns or across.float().tolist()]
