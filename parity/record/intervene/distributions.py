"""Whether two values could be draws from one distribution, and so differ only by seed, at about six sigma."""

from __future__ import annotations

import math

import torch

from ..digest.tensors import plain, row_digests

_SAMPLE = 1 << 16
_SIGMAS, _LEAST_ROWS = 6.5, 16


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    flat = plain(tensor).view(-1)
    return flat[:: -(-len(flat) // _SAMPLE) or 1].cpu().double()


def _spread(values: torch.Tensor) -> tuple[float, float]:
    """The log of the variance, and the variance of that estimate."""
    centred = values - values.mean()
    variance = float(centred.square().mean())
    return math.log(variance), max(float(centred.pow(4).mean()) / variance**2 - 1, 0.8) / len(values)


def describe_values(tensor: torch.Tensor) -> str:
    values = _sample(tensor)
    if not len(values) or bool((values == values[0]).all()):
        return f"all {float(values[0]):.6g}" if len(values) else "empty"
    return f"mean {values.mean():.3g}, deviation {values.std():.3g}, from {values.min():.3g} to {values.max():.3g}"


def same_distribution(first: torch.Tensor, second: torch.Tensor) -> bool:
    a, b = _sample(first), _sample(second)
    if torch.equal(a, b):
        return True
    if min(len(a), len(b)) == 1:  # One number says little, unless it is a round one that no draw would give.
        return all(float(values[0] * 1024) % 1 for values in (a, b))
    if any(bool((values == values[0]).all()) for values in (a, b)):
        return False
    # Kolmogorov and Smirnov's test sees any change of shape; the variance test sees a small change of scale sooner.
    both = torch.cat([a, b])
    below = [torch.searchsorted(values.sort().values, both, right=True) / len(values) for values in (a, b)]
    if float((below[0] - below[1]).abs().max()) > 3 * math.sqrt(1 / len(a) + 1 / len(b)):
        return False
    (log_a, error_a), (log_b, error_b) = _spread(a), _spread(b)
    return min(len(a), len(b)) < 48 or abs(log_a - log_b) <= _SIGMAS * math.sqrt(error_a + error_b)


def is_constant(tensor: torch.Tensor) -> bool:
    """Of one value throughout, which many unrelated tensors may share."""
    values = _sample(tensor)
    return (
        bool((values == values[0]).all()) if len(values) > 1 else not any(float(value * 1024) % 1 for value in values)
    )


def independent(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors could come from two seeds. Shifted, reordered or further trained weights could not."""
    a, b = _sample(first), _sample(second)
    if len(a) < 8 or first.shape != second.shape:
        return True
    if torch.equal(*(plain(each).view(-1).sort().values.cpu().double() for each in (first, second))):
        return False
    if first.dim() > 1 and first[0].numel() >= 8:
        mine, theirs = (
            {*row_digests(rows[rows.flatten(1).std(1) > 0][:8192])} for rows in (plain(first), plain(second))
        )
        if mine & theirs:
            return False
    # A padding row or a triangle of zeros is the same in any draw.
    apart = a != b
    if int(apart.sum()) < 8:
        return False
    return not abs(float(torch.corrcoef(torch.stack([a[apart], b[apart]]))[0, 1])) > _SIGMAS / math.sqrt(
        int(apart.sum())
    )


def could_be_redrawn(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two values of a buffer look like independent draws. Most are constants, such as masks or tables."""
    a, b = _sample(first), _sample(second)
    if not first.is_floating_point() or torch.equal(a.sort().values, b.sort().values):
        return False
    if any(
        len(values.unique()) < 0.9 * len(values) or ((values * 1e3 + 0.5) % 1 - 0.5).abs().max() < 1e-3
        for values in (a, b)
    ):
        return False  # Repeated or round numbers.
    return len(a) < 3 or abs(float(torch.corrcoef(torch.stack([a, b]))[0, 1])) < _SIGMAS / math.sqrt(len(a))


def same_treatment(theirs: torch.Tensor, draws: list[torch.Tensor]) -> bool:
    """Whether `theirs` could be one more of these random preparations of the same examples."""
    samples = [_sample(tensor) for tensor in (theirs, *draws)]
    if not all(map(len, samples)):
        return True
    if len({draw.shape[1:].numel() for draw in draws}) == 1 and theirs.shape[1:].numel() != draws[0].shape[1:].numel():
        return False
    # The commonest values are the ones that masking writes. A least spread allows for what is rare in a few draws.
    marks, size = [values.mode().values for values in samples[:2]], float(samples[1].std(correction=0))
    table = torch.tensor(
        [[v.mean(), v.std(correction=0), *((v == mark).double().mean() for mark in marks)] for v in samples]
    )
    least = torch.tensor([0.03 * size, 0.03 * size, *[max(0.01, 1 / len(samples[0]))] * 2])
    return bool(((table[0] - table[1:].mean(0)).abs() <= _SIGMAS * table[1:].std(0).maximum(least)).all())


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
