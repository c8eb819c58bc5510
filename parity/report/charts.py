"""The geometry of the report's line charts, which the template draws as SVG."""

import math
from dataclasses import dataclass

WIDTH, HEIGHT = 520, 190
LEFT, RIGHT, TOP, BOTTOM = 66, 506, 10, 164

Series = list[tuple[int, float | None]]


@dataclass
class Chart:
    title: str
    paths: list[str]
    y_ticks: list[tuple[float, str]]
    x_ticks: list[tuple[float, str]]
    mark: float | None
    """Where the first divergence falls."""


def line_chart(title: str, series: list[Series], last: int, mark: int | None) -> Chart | None:
    finite = [[(x, y) for x, y in points if y is not None and math.isfinite(y)] for points in series]
    values = [y for points in finite for _, y in points]
    if not values:
        return None
    low, high = min(values), max(values)
    if low == high:
        low, high = (low - abs(low) / 2, high + abs(high) / 2) if low else (0, 1)

    def across(update: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (update - 1) / max(1, last - 1), 1)

    def down(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - low) / (high - low), 1)

    digits = min(9, max(3, 2 + math.ceil(math.log10(max(abs(low), abs(high)) / (high - low)))))
    return Chart(
        title,
        ["M" + "L".join(f"{across(x)} {down(y)}" for x, y in points) + "h0.1" if points else "" for points in finite],
        [(down(value), f"{value:.{digits}g}") for value in (low, (low + high) / 2, high)],
        [(across(x), f"{x:,}") for x in sorted({1 + round(n * (last - 1) / 5) for n in range(6)})],
        across(mark) if mark and mark <= last else None,
    )
