"""Whether the examples that a script is given are like those that it made itself, where it cannot be asked for them."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from ..digest.sketches import projected
from ..digest.tensors import plain
from .distributions import SIGMAS
from .preparation import Fields

_LEAST_ROWS, _MOST_ROWS, _MOST_COLUMNS = 16, 4096, 4096
_NEAR = 0.05
"""Rows this close, as a share of their field's spread, may be one example with a slight augmentation."""
_LOG_ODDS, _LEAST_WRONG = 16, 20


def _features(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    values = plain(tensor).reshape(rows, -1)
    values = values[:, :: -(-values.shape[1] // _MOST_COLUMNS)].cpu().contiguous()
    # Scattered, since neighbouring classes or tokens are no more alike than any others.
    return projected(values if values.is_floating_point() else values.long() * 40_503 % 65_521).nan_to_num(0, 0, 0)


def _nearest(rows: torch.Tensor, among: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's distance from the nearest other one, and that one's place."""
    found = []
    for start in range(0, len(rows), 512):
        distances = torch.cdist(rows[start : start + 512], among)
        if rows is among:
            distances.diagonal(start).fill_(math.inf)
        found.append(distances.min(1))
    return torch.cat([each.values for each in found]), torch.cat([each.indices for each in found])


class Mismatch(NamedTuple):
    update: int
    row: list[str]


def _mismatched(keys: list[torch.Tensor], values: list[torch.Tensor], classes: bool) -> tuple[torch.Tensor, int] | None:
    """The second side's rows that have a key of the first side's with another value, and how many have such a key.

    None unless the first side gives a key one value only, and this is beyond chance.
    """
    distances, twins = _nearest(keys[0], keys[0])
    repeats = distances < _NEAR
    if ((values[0] - values[0][twins]).norm(dim=1) > _NEAR)[repeats].any():
        return None  # The value is drawn, or changes as training goes on.
    # As close as the first side's own repeats are, or other examples that lie near would count.
    reach = min(_NEAR, 3 * float(distances[repeats].median()) + 1e-6) if repeats.any() else _NEAR / 5
    distances, twins = _nearest(keys[1], keys[0])
    (shared,) = (distances < reach).nonzero(as_tuple=True)
    if not len(shared):
        return None
    mine, theirs = values[1][shared], values[0][twins[shared]]
    wrong = shared[(mine - theirs).norm(dim=1) > _NEAR]
    count = len(twins[wrong].unique())
    # Fisher's test: by chance, the disagreements would fall among the first side's own repeats too.
    significant = count * math.log1p(int(repeats.sum()) / 2 / len(shared)) > _LOG_ODDS
    if classes and not significant and count >= _LEAST_WRONG:
        # In a first epoch nothing repeats. But classes that agree no better than shuffled ones are not noisy labels.
        shuffled = ((mine - theirs.roll(len(theirs) // 2 + 1, 0)).norm(dim=1) > _NEAR).sum()
        significant = len(wrong) > 0.75 * int(shuffled)
    return (wrong, len(shared)) if significant else None


class Likeness:
    def __init__(self) -> None:
        self._sums: dict[str, torch.Tensor] = {}
        """By field and side: the count, sum and sum of squares of the rows' means and deviations."""
        self._rows: dict[tuple[tuple[str, bool], ...], list[tuple[int, torch.Tensor]]] = {}
        """By a batch's fields, and whether each is a loss's target: its update, and features by side, row and field."""
        self._not_classes: set[str] = set()
        self._changed = False

    def unlike(self, name: str, given: torch.Tensor, own: torch.Tensor) -> list[str] | None:
        """Whether a field is distributed otherwise: a row for the finding, once there is enough to tell."""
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
        allowed = SIGMAS * (1 + _LEAST_ROWS / counts.min()) * error + 0.03 * size
        if counts.min() < _LEAST_ROWS or not bool(((means[0] - means[1]).abs() > allowed).any()):
            return None
        return [f"field {name}", *(f"rows of mean {mean:.3g}, deviation {spread:.3g}" for mean, spread in means)]

    def add(self, update: int, given: Fields, own: Fields, targets: dict[str, bool]) -> None:
        """One batch, as given and as the script made it. `targets` are its loss's, each with whether it was sampled."""
        inputs = [tensor for name, tensor in own.items() if name not in targets and tensor.dim()]
        rows = len(max(inputs, key=torch.numel)) if inputs else 0
        names = [
            name
            for name, tensor in own.items()
            # A loss may take each example's targets in a run of rows.
            if rows and tensor.numel() and tensor.dim() and not len(tensor) % rows and not tensor.is_complex()
        ]
        kept = self._rows.setdefault(tuple((name, name in targets) for name in names), [])
        if len(names) > 1 and len(kept) * rows < _MOST_ROWS:
            sides = [torch.stack([_features(side[name], rows) for name in names], 1) for side in (given, own)]
            kept.append((update, torch.stack(sides)[:, :_MOST_ROWS]))
            self._changed = self._changed or not torch.equal(*sides)
            self._not_classes.update(name for name in names if targets.get(name, True) or own[name].is_floating_point())

    def mismatch(self) -> Mismatch | None:
        """A field that goes with the others in one way on one side, and in another on the other, as wrong labels do."""
        for fields, batches in self._rows.items() if self._changed else ():
            if not batches:
                continue
            updates = [update for update, features in batches for _ in range(features.shape[1])]
            features = torch.cat([features for _, features in batches], 1)
            features = features - features.mean((0, 1))
            features /= features.square().sum(3, keepdim=True).mean((0, 1)).sqrt().clamp(min=1e-30)
            for place, (name, _) in enumerate(fields):
                inputs = [other for other, (_, is_target) in enumerate(fields) if other != place and not is_target]
                keys, values = list(features[:, :, inputs].flatten(2)), list(features[:, :, place])
                for order in (1, -1) if inputs else ():
                    if found := _mismatched(keys[::order], values[::order], name not in self._not_classes):
                        cells = ["one for each example", f"another for {len(found[0])} of {found[1]} such examples"]
                        return Mismatch(updates[int(found[0][0])], [f"field {name}", *cells[::order]])
        return None
