"""How large a typical tensor is, and a sketch of many tensors in which a large one cannot drown the others."""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from statistics import median_low

from parity.trace.format import Summary, rounded

Sized = tuple[float, int]
"""A tensor's norm, and how many elements it has."""
_SHARE_OF_MEDIAN = 0.1


@lru_cache(maxsize=4096)
def shape(layout: str) -> list[int]:
    return [int(size) for size in layout.partition("[")[2].rstrip("]").split(",") if size]


def leading(layout: str) -> int:
    """The first dimension, or 0 for a single number."""
    return next(iter(shape(layout)), 0)


def elements(layout: str) -> int:
    """Of a layout such as `float32[4,12]`."""
    return math.prod(int(size) for size in layout.partition("[")[2].rstrip("]").split(",") if size)


def _root_mean_squares(tensors: Iterable[Sized]) -> list[tuple[float, int]]:
    return sorted((norm / math.sqrt(count), count) for norm, count in tensors if count and 0 < norm < math.inf)


def median_tensor(tensors: Iterable[Sized]) -> float:
    """The root mean square of the tensor in the middle."""
    return median_low([size for size, _ in _root_mean_squares(tensors)] or [0.0])


def median_element(tensors: Iterable[Sized]) -> float:
    """The same, counted by elements. Among weights it passes over the many small biases that start at zero."""
    sizes = _root_mean_squares(tensors)
    left = sum(count for _, count in sizes) / 2
    for size, count in sizes:
        left -= count
        if left <= 0:
            return size
    return 0.0


def balanced(summaries: Mapping[int, Summary], sizes: Mapping[int, int], weights: bool) -> list[float]:
    """A count, the least size that an element was taken to have, and a sketch of the tensors at unit norm."""
    finite = [(sketch, sizes[n]) for n, (_, sketch) in summaries.items() if all(map(math.isfinite, sketch))]
    sized = [(sketch[0], count) for sketch, count in finite]
    floor = median_element(sized) if weights else _SHARE_OF_MEDIAN * median_tensor(sized)
    scaled = [(sketch, scale) for sketch, count in finite if (scale := max(sketch[0], floor * math.sqrt(count)))]
    logs = math.fsum(math.log(scale) for _, scale in scaled) / math.sqrt(len(scaled) or 1)
    projections = (math.fsum(sketch[place] / scale for sketch, scale in scaled) for place in (1, 2, 3))
    return [len(scaled), float(f"{floor:.2g}"), *rounded([logs, *projections])]
