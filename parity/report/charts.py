"""The geometry of the report's line charts, which the template draws as SVG."""

import math
from dataclasses import dataclass

WIDTH, HEIGHT = 520, 190
LEFT, RIGHT, TOP, BOTTOM = 66, 506, 10, 164
_LOWEST_POWER = -2

Series = list[tuple[int, float | None]]


@dataclass
class Chart:
    title: str
    paths: list[str]
    y_ticks: list[tuple[float, str]]
    x_ticks: list[tuple[float, str]]
    mark: float | None
    """Where the first divergence falls."""
    limit: float | None = None
    """The height above which a score is a fault."""


@dataclass
class Bars:
    rows: list[tuple[str, float, float]]
    """A name, its score, and the bar's length in percent."""
    limit: float


def _across(update: float, last: int) -> float:
    return round(LEFT + (RIGHT - LEFT) * (update - 1) / max(1, last - 1), 1)


def _round_step(least: float) -> float:
    """1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(least or 1))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)


def _x_ticks(last: int) -> list[tuple[float, str]]:
    step = max(1, round(_round_step(last / 6)))
    return [(_across(x, last), f"{x:,}") for x in sorted({1, *range(step, last + 1, step)})]


def _path(points: list[tuple[float, float]]) -> str:
    return "M" + "L".join(f"{x} {y}" for x, y in points) + "h0.1" if points else ""


def line_chart(title: str, series: list[Series], last: int, mark: int | None) -> Chart | None:
    finite = [[(x, y) for x, y in points if y is not None and math.isfinite(y)] for points in series]
    values = [y for points in finite for _, y in points]
    if not values:
        return None
    low, high = min(values), max(values)
    if high - low <= 1e-9 * abs(high):
        low, high = (low - abs(low) / 2, high + abs(high) / 2) if low else (0, 1)
    step = _round_step(high / 4 - low / 4)
    ticks = [count * step for count in range(math.floor(low / step), math.ceil(high / step) + 1)]
    low, high = ticks[0], ticks[-1]

    def down(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - low) / (high - low), 1)

    return Chart(
        title,
        [_path([(_across(x, last), down(y)) for x, y in points]) for points in finite],
        [(down(value), f"{value:.11g}" if abs(value) < 1e6 else f"{value:g}") for value in ticks],
        _x_ticks(last),
        _across(mark, last) if mark and mark <= last else None,
    )


def _top_power(scores: list[float]) -> int:
    return max(2, math.ceil(math.log10(max(1, *scores))))


def _share(score: float, top: int) -> float:
    """Its place on a logarithmic scale."""
    return (math.log10(max(score, 10.0**_LOWEST_POWER)) - _LOWEST_POWER) / (top - _LOWEST_POWER)


def score_chart(scores: list[tuple[int, float]], limit: float, last: int, mark: int | None) -> Chart:
    top = _top_power([score for _, score in scores])

    def down(score: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * _share(score, top), 1)

    return Chart(
        "Highest score, by update",
        [_path([(_across(update, last), down(score)) for update, score in scores])],
        [(down(10.0**power), f"{10.0**power:g}") for power in range(_LOWEST_POWER, top + 1, 1 + top // 5)],
        _x_ticks(last),
        _across(mark, last) if mark and mark <= last else None,
        down(limit),
    )


def gap_chart(gaps: list[tuple[int, float]]) -> Chart:
    """On a logarithmic scale, from float64's rounding up."""
    last = gaps[-1][0]

    def down(gap: float) -> float:
        return round(TOP + (BOTTOM - TOP) * -math.log10(min(max(gap, 1e-16), 1)) / 16, 1)

    path = _path([(_across(number, last), down(gap)) for number, gap in gaps])
    ticks = [(down(10.0**-power), f"{10.0**-power:g}") for power in range(0, 17, 4)]
    return Chart("Relative gap, by operator", [path], ticks, _x_ticks(last), None)


def score_bars(scores: list[tuple[str, float]], limit: float) -> Bars:
    top = _top_power([score for _, score in scores])
    rows = [(name, score, round(100 * _share(score, top), 1)) for name, score in scores]
    return Bars(rows, round(100 * _share(limit, top), 1))
