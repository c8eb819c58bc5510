"""Runs the three backends in turn, round after round."""

from pathlib import Path
from typing import Any

from parity.bench import figures
from parity.bench.timing import Timer, Timing
from parity.console import say
from parity.launch.devices import copies_fit
from parity.launch.sides import BACKENDS, Side, backend_side
from parity.training.plan import Plan

_PACKAGES = {**BACKENDS, figures.BARE: "parity.bare_ddp"}


def three_sides(plan: Plan) -> dict[str, Side]:
    return {name: backend_side(name, plan, package=package) for name, package in _PACKAGES.items()}


def rotated(sides: dict[str, Side], number: int) -> dict[str, Side]:
    """Each round starts with another side, so that none always meets a cold cache or a hot processor."""
    names, first = list(sides), number % len(sides)
    return {name: sides[name] for name in names[first:] + names[:first]}


def _can_take_turns(plan: Plan) -> bool:
    """Not with loader workers, which would get ahead during the other sides' turns."""
    return plan.recipe.accelerator == "cpu" and not plan.recipe.num_workers and copies_fit(plan, len(_PACKAGES))


def bench(plans: list[Plan], out: Path, rounds: int, warm_up: int, timeout: float) -> dict[str, Any]:
    """The result as JSON. It stops after a round whose three runs do not end on the same weights."""
    rows, head_to_head = [], {}
    result = {"schema": 1, **plans[0].describe(), "rounds": rounds, "warm_up": warm_up, "out": str(out)}
    for plan in plans:
        sides, devices = three_sides(plan), plan.recipe.devices
        timings: dict[str, list[Timing]] = {name: [] for name in sides}
        timer = Timer(out, devices, warm_up, timeout, _can_take_turns(plan))
        for number in range(rounds):
            say(f"Round {number + 1} of {rounds} on {devices} device{'s' * (devices > 1)}")
            for name, timing in timer.time(rotated(sides, number)).items():
                timings[name].append(timing)
            weights = {name: sorted({digest for t in runs for digest in t.weights}) for name, runs in timings.items()}
            if len({digest for digests in weights.values() for digest in digests}) > 1:
                advice = (
                    "The backends end on different weights, so their times are not comparable. `parity run` says why."
                )
                return result | {"verdict": "diverged", "weights": weights, "results": [], "recommendation": advice}
        per_update = plan.recipe.batch_size * devices * plan.epoch_batches / plan.epoch_updates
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
