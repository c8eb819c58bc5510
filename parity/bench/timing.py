"""Timed runs of each side, and the figures and ratios that come of them."""

import json
import math
import os
import select
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean, median, quantiles, stdev
from typing import Any, NamedTuple

from parity.errors import RunFailed
from parity.launch.files.footprint import FilePolicy
from parity.launch.process import supervise
from parity.launch.sides import Side
from parity.launch.watched import Places, Watched
from parity.record.config import RecordConfig, TimingConfig, Turns
from parity.storage import remove

_WARM_UP = 5
_MATTERS = 0.02
"""A difference in step time below this is not worth a choice of framework."""
# Student's t for a two-sided 95% interval, by degrees of freedom; past the table, its last value errs on the wide side.
_T = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228, 2.201, 2.179, 2.16, 2.145, 2.131]


class UpdateTimes(NamedTuple):
    """One update on one rank."""

    ended: float
    waited: float
    evaluated: float
    """Seconds of evaluation since the update before."""
    cpu: float
    """Seconds of CPU time that the process had used by then."""
    fetched: int
    """Examples that came from DataLoaders."""
    given: int
    """Examples in the first model call of each backward pass."""


def rotated(sides: dict[str, Side], number: int) -> dict[str, Side]:
    """Each round starts with another side, so that none always meets a cold cache or a hot processor."""
    names, first = list(sides), number % len(sides)
    return {name: sides[name] for name in names[first:] + names[:first]}


def default_warm_up(updates: int) -> int:
    return max(1, min(_WARM_UP, updates // 2))


@dataclass(frozen=True)
class Timing:
    start_up: float
    """Seconds from the launch to the first batch."""
    steps: list[float]
    """Seconds for each update after the warm-up, without those that an evaluation fell into."""
    waiting: float | None
    """Mean seconds of each of those spent waiting for a DataLoader, if there is one."""
    examples: float
    """Mean examples in each of those, over all ranks."""
    evaluation: float
    """Mean seconds for one evaluation."""
    memory: list[int]
    """Peak resident bytes, by rank."""
    gpu_memory: list[int | None]
    weights: list[str]
    """The digest of the final weights, by rank."""
    cpu: list[float]
    """CPU seconds for each timed update, over all ranks."""


@dataclass(frozen=True)
class Timer:
    out: Path
    """Logs go to `out/logs`."""
    ranks: int
    warm_up: int | None
    timeout: float
    take_turns: bool
    """Whether the sides stay in memory together and alternate every few updates, or run one after another."""
    policy: FilePolicy | None = None
    """For users' commands, which are ended from outside after `stop_after` updates, and isolated."""
    stop_after: int | None = None

    def time(self, sides: Mapping[str, Side], recorded: Mapping[str, RecordConfig] | None = None) -> dict[str, Timing]:
        """A side that is named in `recorded` is recorded too, so that the recorder's cost can be measured."""
        work, launched = self.out / "timed", {}

        def start(name: str, turns: Turns | None) -> Watched:
            folder, config = work / name / "timings", (recorded or {}).get(name, RecordConfig())
            for made in filter(None, (str(folder), config.trace)):
                os.makedirs(made)
            timing = TimingConfig(str(folder), turns, self.stop_after if self.policy else None)
            config = replace(config, timing=timing, rerun=self.policy is not None)
            log = self.out / "logs" / (f"{name}.log" if self.policy else f"{name}-{self.ranks}.log")
            launched[name] = time.time()
            return Watched(sides[name], Places.beside(work / name / "out", log), config, self.policy, (work, log))

        work.mkdir()
        if self.take_turns:
            _relay([partial(start, name) for name in sides], self.ranks, work, self.timeout)
        else:
            for name in sides:
                with closing(start(name, None)) as side:
                    _finish(side, self.timeout, side.end_if_stopped)
        timings = {
            name: _read(sides[name].label, work / name / "timings", launched[name], self.warm_up) for name in sides
        }
        remove(work)
        return timings


def _read(label: str, folder: Path, launched: float, warm_up: int | None) -> Timing:
    ranks = [json.loads(path.read_text()) for path in sorted(folder.iterdir(), key=lambda path: int(path.stem))]
    if not ranks or ranks[0]["failed"]:
        reason = ranks[0]["failed"][0] if ranks else "no optimizer's step was seen"
        raise RunFailed(f"{label} cannot be timed: {reason}.")
    by_rank = [[UpdateTimes(*step) for step in rank["steps"]] for rank in ranks]
    updates = by_rank[0]  # The ranks wait for each other in every step, so one rank's clock serves.
    timed = [
        n for n in range(warm_up or default_warm_up(len(updates)), min(map(len, by_rank))) if not updates[n].evaluated
    ]
    evaluations = [
        seconds for seconds in (*(update.evaluated for update in updates), ranks[0]["last_evaluation"]) if seconds
    ]
    if not timed:
        raise RunFailed(
            f"{label} has no update to time: each was in the warm-up, or came straight after an evaluation."
        )
    loaded = any(update.fetched for update in updates[1:])
    # A loader may fetch ahead, into the update before. The model's count serves wherever it counts the same thing.
    given = not loaded or any(update.fetched == update.given > 0 for update in updates)
    return Timing(
        start_up=max(rank["first_batch"] for rank in ranks) - launched,
        steps=[updates[n].ended - updates[n - 1].ended for n in timed],
        waiting=fmean(updates[n].waited for n in timed) if loaded else None,
        examples=fmean(sum(own[n].given if given else own[n].fetched for own in by_rank) for n in timed),
        evaluation=fmean(evaluations or [0.0]),
        memory=[rank["memory"] for rank in ranks],
        gpu_memory=[rank["gpu_memory"] for rank in ranks],
        weights=[rank["weights"] for rank in ranks],
        cpu=[sum(own[n].cpu - own[n - 1].cpu for own in by_rank) for n in timed],
    )


def _finish(side: Watched, timeout: float, tick: Callable[[], None] = lambda: None) -> None:
    supervise([side.job], timeout, tick)
    _require_success(side)


def _require_success(side: Watched) -> None:
    if failure := side.failure():
        raise RunFailed(f"{side.side.label} {failure}")


@contextmanager
def _pipe(path: str) -> Iterator[int]:
    os.mkfifo(path)
    descriptor = os.open(path, os.O_RDWR)  # Held open, or a byte would be lost while no rank is reading.
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _relay(starts: list[Callable[[Turns], Watched]], ranks: int, folder: Path, timeout: float) -> None:
    """Runs several sides as a relay: one trains for a few updates while the others wait.

    A machine's speed drifts by more than backends differ, over seconds. Short turns give every side the same machine.
    Each rank has a named pipe, and waits on it for a byte from the same rank of the side before.

    Every side must make the same number of updates. However this returns, none of their processes is left.
    """
    names = [str(folder / f"turn-{place}") for place in range(len(starts))]
    timeout *= len(starts)  # A side makes no progress while it waits.
    sides: list[Watched] = []

    def watch() -> None:
        for side in sides:
            if not side.job.running(timeout):
                _require_success(side)

    with ExitStack() as stack:
        pipes = [[stack.enter_context(_pipe(f"{name}-{rank}")) for rank in range(ranks)] for name in names]
        for place, start in enumerate(starts):
            for pipe in pipes[place] if place else ():  # Start-up takes a turn too, so that it can be timed.
                while not select.select([pipe], [], [], 0.1)[0]:
                    watch()
                os.read(pipe, 1)
            sides.append(start(Turns(wait=names[place], wake=names[(place + 1) % len(names)])))
            stack.callback(sides[-1].close)
        for side, following in zip(sides, [*pipes[1:], []], strict=True):
            _finish(side, timeout, watch)
            for pipe in following:
                os.write(pipe, b".")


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


def measurable(found: dict[str, float]) -> bool:
    return not found["low"] <= 1 <= found["high"] and abs(found["ratio"] - 1) >= _MATTERS
