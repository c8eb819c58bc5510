"""Runs the three backends in turn, round after round."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from parity.bench import figures
from parity.bench.timing import Timer, Timing
from parity.console import plural, say
from parity.launch.sides import Side
from parity.workload_command import BACKENDS, Training


def three_sides(training: Training) -> dict[str, Side]:
    return {name: training.side(name) for name in (*BACKENDS, figures.BARE)}


def rotated(sides: dict[str, Side], number: int) -> dict[str, Side]:
    """Each round starts with another side, so that none always meets a cold cache or a hot processor."""
    names, first = list(sides), number % len(sides)
    return {name: sides[name] for name in names[first:] + names[:first]}


def bench(trainings: list[Training], out: Path, rounds: int, warm_up: int, timeout: float) -> dict[str, Any]:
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
        rows += [row | {"took_turns": timer.take_turns} for row in figures.summarise(timings, devices, per_update)]
        head_to_head[devices] = figures.ratio(*(figures.step_medians(timings[name]) for name in BACKENDS))
    figures.add_scaling(rows)
    faster, advice = figures.recommend(head_to_head)
    return result | {
        "verdict": "identical",
        "results": rows,
        "lightning_to_accelerate": [{"devices": devices, **found} for devices, found in head_to_head.items()],
        "faster": faster,
        "recommendation": advice,
    }
