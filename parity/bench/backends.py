"""Times the three backends in turn, round after round, and says which is faster."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from parity.bench.timing import Timer, Timing, figures_of, measurable, ratio, rotated, step_medians
from parity.console import plural, say
from parity.launch.sides import Side
from parity.workload_command import BACKENDS, Training

BARE = "bare"


def three_sides(training: Training) -> dict[str, Side]:
    return {name: training.side(name) for name in (*BACKENDS, BARE)}


def _summarise(timings: dict[str, list[Timing]], devices: int, examples_per_update: float) -> list[dict[str, Any]]:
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


def _add_scaling(rows: list[dict[str, Any]]) -> None:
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


def bench_backends(trainings: list[Training], out: Path, rounds: int, warm_up: int, timeout: float) -> dict[str, Any]:
    """The result as JSON. It stops after a round whose three runs do not end on the same weights."""
    rows, head_to_head = [], {}
    result = {"schema": 1, **asdict(trainings[0].facts), "rounds": rounds, "warm_up": warm_up, "out": str(out)}
    for training in trainings:
        sides, devices = three_sides(training), training.devices
        timings: dict[str, list[Timing]] = {name: [] for name in sides}
        timer = Timer(out, devices, warm_up, timeout, training.can_take_turns(len(sides)))
        for number in range(rounds):
            say(f"Round {number + 1} of {rounds} on {plural(devices, 'device')}")
            for name, timing in timer.time(rotated(sides, number)).items():
                timings[name].append(timing)
            weights = {name: sorted({digest for t in runs for digest in t.weights}) for name, runs in timings.items()}
            if len({digest for digests in weights.values() for digest in digests}) > 1:
                advice = (
                    "The backends end on different weights, so their times are not comparable. `parity run` says why."
                )
                return result | {"verdict": "diverged", "weights": weights, "results": [], "recommendation": advice}
        per_update = training.examples_per_update
        rows += [row | {"took_turns": timer.take_turns} for row in _summarise(timings, devices, per_update)]
        head_to_head[devices] = ratio(*(step_medians(timings[name]) for name in BACKENDS))
    _add_scaling(rows)
    faster, advice = recommend(head_to_head)
    return result | {
        "verdict": "identical",
        "results": rows,
        "lightning_to_accelerate": [{"devices": devices, **found} for devices, found in head_to_head.items()],
        "faster": faster,
        "recommendation": advice,
    }
