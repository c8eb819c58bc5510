"""Whether two values could be draws from one distribution, and so differ only by seed, at about six sigma."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable

import torch

from ..digest.tensors import evenly_spaced, layout, plain, row_digests

_SAMPLE = 1 << 16
SIGMAS = 6.5
DRAWS, _PILOTS = 20, 4
"""Of each side's draws, the first few choose what is measured of the others."""
_MOST_INVERSIONS = 6
"""Mann and Whitney's U. Two sets of 16 from one distribution overlap so little once in ten million times."""


def sampled(tensor: torch.Tensor) -> torch.Tensor:
    return evenly_spaced(tensor, _SAMPLE)


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    return sampled(tensor).flatten().double()


def rounding_of(*tensors: torch.Tensor) -> float:
    """The relative gap that some hundreds of roundings may leave, in the narrowest of these types."""
    return 2.0**-6 if any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in tensors) else 2e-5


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
    return min(len(a), len(b)) < 48 or abs(log_a - log_b) <= SIGMAS * math.sqrt(error_a + error_b)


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
    return not abs(float(torch.corrcoef(torch.stack([a[apart], b[apart]]))[0, 1])) > SIGMAS / math.sqrt(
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
    return len(a) < 3 or abs(float(torch.corrcoef(torch.stack([a, b]))[0, 1])) < SIGMAS / math.sqrt(len(a))


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    return float((first - second).square().mean().sqrt())


def _finite(draws: list[torch.Tensor]) -> list[torch.Tensor]:
    return [_sample(draw).nan_to_num(0, 0, 0) for draw in draws]


def _separate(mine: list[float], theirs: list[float], least: float) -> bool:
    """Whether nearly all of one side's numbers lie above the other's. That holds for any shape of distribution."""
    gaps = [x - y for x in mine[_PILOTS:] for y in theirs[_PILOTS:]]
    return any(sum(sign * gap <= least for gap in gaps) <= _MOST_INVERSIONS for sign in (1, -1))


def _described(theirs: list[torch.Tensor], mine: list[torch.Tensor]) -> list[str]:
    a, b = _finite(theirs[:2]), _finite(mine[:2])
    cells = [f"mean {side[0].mean():.3g}, deviation {side[0].std(correction=0):.3g}" for side in (a, b)]
    if len(set(map(len, a + b))) > 1:
        return [f"{layout(side[0])}, {cell}" for side, cell in zip((theirs, mine), cells)]
    return [
        f"{cells[0]}, draws {_distance(*a):.3g} apart",
        f"{cells[1]}, draws {_distance(*b):.3g} apart and {_distance(a[0], b[0]):.3g} from those",
    ]


def unlike_draws(theirs: list[torch.Tensor], mine: list[torch.Tensor]) -> list[str] | None:
    """A description of each side's random preparations of the same examples, if they differ by more than chance."""
    rounding, sides = rounding_of(theirs[0], mine[0]), (_finite(theirs), _finite(mine))
    a, b = sides
    if not all(map(len, a + b)):
        return None
    least = rounding * float(torch.cat([a[0], b[0]]).square().mean().sqrt())

    def separate(measure: Callable[[torch.Tensor], Any], by: float = least) -> bool:
        return _separate([float(measure(draw)) for draw in a], [float(measure(draw)) for draw in b], by)

    def share(mark: torch.Tensor, draw: torch.Tensor) -> torch.Tensor:
        return ((draw - mark).abs() <= least).double().mean()

    # The commonest values are the ones that masking writes.
    shares = (functools.partial(share, side[0].mode().values) for side in sides)
    spread = functools.partial(torch.std, correction=0)
    if separate(len, 0) or separate(torch.mean) or separate(spread) or any(separate(each, 0.01) for each in shares):
        return _described(theirs, mine)
    if len(set(map(len, a + b))) > 1:
        return None
    # Those measures ignore where a value lies, and so which example it is of. These do not.
    centres = [torch.stack(side[:_PILOTS]).mean(0) for side in sides]
    direction = (centres[0] - centres[1]) / (_distance(*centres) or 1)
    elsewhere = separate(lambda draw: (draw * direction).mean())
    wider = separate(functools.partial(_distance, (centres[0] + centres[1]) / 2))
    return _described(theirs, mine) if elsewhere or wider else None


def out_of_reach(theirs: list[torch.Tensor], mine: list[torch.Tensor]) -> list[str] | None:
    """The same, for a few of theirs that all lie much further from my draws than those do from one another."""
    a, b = _finite(theirs), _finite(mine)
    if len(set(map(len, a + b))) > 1 or not len(a[0]):
        return None
    reach = 8 * max(_distance(b[0], draw) for draw in b) + rounding_of(theirs[0], mine[0]) * _distance(b[0], 0 * b[0])
    return _described(theirs, mine) if all(_distance(b[0], draw) > reach for draw in a) else None
