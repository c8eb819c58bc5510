"""Timings to figures, ratios and a recommendation."""

import math
from statistics import fmean, median, quantiles, stdev
from typing import Any

from parity.bench.timing import Timing
from parity.console import plural

BARE = "bare"
_MATTERS = 0.02
"""A difference in step time below this is not worth a choice of framework."""
# Student's t for a two-sided 95% interval, by degrees of freedom; past the table, its last value errs on the wide side.
_T = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228, 2.201, 2.179, 2.16, 2.145, 2.131]


def ratio(mine: list[float], theirs: list[float]) -> dict[str, float]:
    """The geometric mean of round-by-round ratios, with a 95% interval.

    A round is the unit, not a step: the steps of one run share whatever else the machine was doing.
    """
    logs = [math.log(a / b) for a, b in zip(mine, theirs, strict=True)]
    margin = _T[min(len(logs) - 2, len(_T) - 1)] * stdev(logs) / math.sqrt(len(logs))
    return {name: math.exp(fmean(logs) + shift) for name, shift in (("ratio", 0), ("low", -margin), ("high", margin))}


def step_medians(rounds: list[Timing]) -> list[float]:
    return [median(timing.steps) for timing in rounds]


def step_means(rounds: list[Timing]) -> list[float]:
    return [fmean(timing.steps) for timing in rounds]


def figures_of(rounds: list[Timing], examples_per_update: float) -> dict[str, Any]:
    steps = [step for timing in rounds for step in timing.steps]
    waits = [timing.waiting for timing in rounds if timing.waiting is not None]
    return {
        "startup_seconds": median(timing.start_up for timing in rounds),
        "step_seconds_median": median(steps),
        "step_seconds_mean": fmean(steps),
        "step_seconds_p95": quantiles(steps, n=20, method="inclusive")[-1],
        "examples_per_second": examples_per_update / fmean(steps) or None,
        "data_wait_seconds": median(waits) if waits else None,
        "data_wait_share": fmean(waits) / fmean(steps) if waits else None,
        "evaluation_seconds": median(timing.evaluation for timing in rounds),
        "peak_memory_bytes": [max(peaks) for peaks in zip(*(t.memory for t in rounds), strict=True)],
        "peak_gpu_memory_bytes": rounds[0].gpu_memory if any(rounds[0].gpu_memory) else None,
    }


def summarise(timings: dict[str, list[Timing]], devices: int, examples_per_update: float) -> list[dict[str, Any]]:
    """One row for each backend."""
    return [
        {
            "backend": backend,
            "devices": devices,
            **figures_of(rounds, examples_per_update),
            "step_to_bare": ratio(step_medians(rounds), step_medians(timings[BARE])),
        }
        for backend, rounds in timings.items()
    ]


def measurable(found: dict[str, float]) -> bool:
    return not found["low"] <= 1 <= found["high"] and abs(found["ratio"] - 1) >= _MATTERS


def add_scaling(rows: list[dict[str, Any]]) -> None:
    """Each row's throughput, to the same backend's on the fewest devices."""
    for row in rows:
        base = min((other for other in rows if other["backend"] == row["backend"]), key=lambda other: other["devices"])
        row["speedup"] = row["examples_per_second"] / base["examples_per_second"]
        row["scaling_efficiency"] = row["speedup"] * base["devices"] / row["devices"]


def recommend(lightning_to_accelerate: dict[int, dict[str, float]]) -> tuple[str | None, str]:
    """The faster backend, if the evidence names one on the most devices, and a sentence that says so."""
    devices = max(lightning_to_accelerate)
    found = lightning_to_accelerate[devices]
    figures = (
        f"on {plural(devices, 'device')}, Lightning's step takes {found['ratio']:.2f} times Accelerate's "
        f"(95% interval {found['low']:.2f} to {found['high']:.2f})"
    )
    if not measurable(found):
        wide = " More --rounds would narrow that." if found["high"] / found["low"] > 1.2 else ""
        return None, f"There is no measurable difference: {figures}.{wide} Choose by the features that you need."
    faster = "accelerate" if found["ratio"] > 1 else "lightning"
    return faster, f"{faster.capitalize()} is faster for this recipe: {figures}."
