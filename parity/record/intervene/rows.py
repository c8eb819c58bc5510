"""Taped examples, cut out of the batches that held them, and how they compare with a script's own."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..digest.digests import plain

_SIGMAS, _LEAST_ROWS = 6.5, 16
Fields = dict[str, torch.Tensor]


class Share(NamedTuple):
    """Some of the examples in one taped batch."""

    fields: Fields
    start: int
    stop: int
    of: int

    def rows(self, name: str) -> torch.Tensor | None:
        """None for a field that has no row, or run of rows, for each example."""
        tensor = self.fields.get(name)
        if tensor is None or (self.start, self.stop) == (0, self.of):
            return tensor
        if not tensor.dim() or len(tensor) % self.of:
            return None
        each = len(tensor) // self.of
        return tensor[self.start * each : self.stop * each]


def joined(shares: list[Share], name: str) -> torch.Tensor | None:
    """None too where the batches are padded to other widths."""
    parts = [rows for share in shares if (rows := share.rows(name)) is not None]
    if len(parts) == len(shares) == 1:
        return parts[0]
    alike = len(parts) == len(shares) and len({part.shape[1:] for part in parts}) == 1 and parts[0].dim()
    return torch.cat(parts) if alike else None


class Likeness:
    """Whether the rows that a script is given are distributed as those that it made itself."""

    def __init__(self) -> None:
        self._sums: dict[str, torch.Tensor] = {}
        """By field and side: the count, sum and sum of squares of the rows' means and deviations."""

    def unlike(self, name: str, given: torch.Tensor, own: torch.Tensor) -> list[str] | None:
        """A row for the finding, once there is enough to tell."""
        if not (own.dim() and own.numel() and given.numel()) or own.is_complex():
            return None
        sums = self._sums.setdefault(name, torch.zeros(2, 3, 2, dtype=torch.float64, device="cpu"))
        for side, tensor in enumerate((given, own)):
            rows = plain(tensor).reshape(len(tensor), -1).float()
            moments = torch.stack([rows.mean(1), rows.std(1, correction=0)], 1).cpu().double()
            sums[side] += torch.stack([torch.ones_like(moments), moments, moments.square()]).sum(1)
        counts, means = sums[:, 0], sums[:, 1] / sums[:, 0]
        variances = (sums[:, 2] / counts - means.square()).clamp(min=0)
        error, size = (variances / counts).sum(0).sqrt(), means.abs().max() + variances.max().sqrt()
        allowed = _SIGMAS * (1 + _LEAST_ROWS / counts.min()) * error + 0.03 * size
        if counts.min() < _LEAST_ROWS or not bool(((means[0] - means[1]).abs() > allowed).any()):
            return None
        return [f"field {name}", *(f"rows of mean {mean:.3g}, deviation {spread:.3g}" for mean, spread in means)]


def _shift(first: torch.Tensor, second: torch.Tensor) -> int | None:
    if first.dim() != 2 or first.numel() != second.numel() or first.shape[1] < 4 or len(first.unique()) < 3:
        return None
    first, second = first.cpu(), second.cpu().reshape(first.shape)
    width = first.shape[1]
    return next((by for by in range(3) if bool((first[:, by:] == second[:, : width - by]).all())), None)


def other_shift(given: Fields, own: Fields) -> list[str] | None:
    """Where one field is another moved along, as a language model's labels are: whether both sides move it alike."""
    names = [name for name in given if not given[name].is_floating_point()]
    for name in names[1:]:
        shifts = [_shift(fields[names[0]], fields[name]) for fields in (given, own)]
        if None not in shifts and shifts[0] != shifts[1]:
            return [f"field {name}", *(f"field {names[0]}, shifted by {by}" for by in shifts)]
    return None
