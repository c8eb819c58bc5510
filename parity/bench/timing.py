"""One timed run of one side."""

import json
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from parity.errors import RunFailed
from parity.launch.process import supervise
from parity.launch.recording import Watched
from parity.launch.sides import Side
from parity.storage import remove


@dataclass(frozen=True)
class Timing:
    start_up: float
    """Seconds from the launch to the first batch."""
    steps: list[float]
    """Seconds for each update after the warm-up, without those that an evaluation fell into."""
    waiting: float
    """Mean seconds of each of those spent waiting for data."""
    evaluation: float
    """Mean seconds for one evaluation."""
    memory: list[int]
    """Peak resident bytes, by rank."""
    gpu_memory: list[int | None]
    weights: list[str]
    """The digest of the final weights, by rank."""


def time_side(side: Side, work: Path, log: Path, warm_up: int, timeout: float, trace: Path | None = None) -> Timing:
    """With `trace`, the recorder runs too, so that its cost can be measured."""
    folder = work / "timings"
    folder.mkdir(parents=True)
    if trace:
        trace.mkdir(parents=True)
    launched = time.time()
    watched = Watched(side, work, log, {"module": "stopwatch", "timings": str(folder), "trace": trace and str(trace)})
    supervise([watched.job], timeout)
    if failure := watched.job.failure():
        raise RunFailed(f"{side.label} {failure}")
    ranks = [json.loads(path.read_text()) for path in sorted(folder.iterdir(), key=lambda path: int(path.stem))]
    remove(work)
    marks = ranks[0]["steps"]  # The ranks wait for each other in every step, so one rank's clock serves.
    timed = [(now[0] - before[0], now[1]) for before, now in pairwise(marks[warm_up - 1 :]) if not now[2]]
    evaluations = [seconds for seconds in (*(mark[2] for mark in marks), ranks[0]["last_evaluation"]) if seconds]
    if not timed:
        raise RunFailed("no update was left to time, as an evaluation came before each. Use a smaller --batch-size.")
    return Timing(
        start_up=max(rank["first_batch"] for rank in ranks) - launched,
        steps=[seconds for seconds, _ in timed],
        waiting=fmean(waited for _, waited in timed),
        evaluation=fmean(evaluations or [0.0]),
        memory=[rank["memory"] for rank in ranks],
        gpu_memory=[rank["gpu_memory"] for rank in ranks],
        weights=[rank["weights"] for rank in ranks],
    )
