"""Whether two tensors could be two draws from one distribution. The thresholds are about six sigma."""

from __future__ import annotations

import math

import torch

from .digests import plain

_SAMPLE = 1 << 16
_SIGMAS = 6.5


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    flat = plain(tensor).view(-1)
    return flat[:: -(-len(flat) // _SAMPLE) or 1].cpu().double()


def _spread(values: torch.Tensor) -> tuple[float, float]:
    """The log of the variance, and the variance of that estimate."""
    centred = values - values.mean()
    variance = float(centred.square().mean())
    return math.log(variance), max(float(centred.pow(4).mean()) / variance**2 - 1, 0.8) / len(values)


def describe(tensor: torch.Tensor) -> str:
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


def same_scale(first: torch.Tensor, second: torch.Tensor) -> bool:
    """For two random augmentations of the same examples, whose values are not independent draws."""
    a, b = _sample(first), _sample(second)
    if not first.is_floating_point() or min(len(a), len(b)) < 64:
        return True
    small, large = sorted([float(a.std()), float(b.std())])
    return large <= 1.5 * small and abs(float(a.mean() - b.mean())) <= 0.5 * large
