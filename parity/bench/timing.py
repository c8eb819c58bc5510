"""One timed run of each side."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from parity.bench.turns import finish, relay
from parity.errors import RunFailed
from parity.launch.sides import Side
from parity.launch.watched import Places, Watched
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
    recording: list[float]
    """Seconds of each timed update that were spent in the recorder, if it ran."""


@dataclass(frozen=True)
class Timer:
    out: Path
    """Logs go to `out/logs`."""
    ranks: int
    warm_up: int
    timeout: float
    take_turns: bool
    """Whether the sides stay in memory together and alternate every few updates, or run one after another."""

    def time(self, sides: Mapping[str, Side], traces: Mapping[str, Path] | None = None) -> dict[str, Timing]:
        """A side that is named in `traces` is recorded too, so that the recorder's cost can be measured."""
        work, launched = self.out / "work", {}

        def start(name: str, turns: dict[str, str] | None) -> Watched:
            folder, trace = work / name / "timings", (traces or {}).get(name)
            for made in filter(None, (folder, trace)):
                made.mkdir(parents=True)
            settings = {"module": "stopwatch", "timings": str(folder), "trace": trace and str(trace), "turns": turns}
            launched[name] = time.time()
            return Watched(
                sides[name], Places.beside(work / name, self.out / f"logs/{name}-{self.ranks}.log"), settings
            )

        work.mkdir()
        if self.take_turns:
            relay([partial(start, name) for name in sides], self.ranks, work, self.timeout)
        else:
            for name in sides:
                finish(start(name, None), self.timeout)
        timings = {name: _read(work / name / "timings", launched[name], self.warm_up) for name in sides}
        remove(work)
        return timings


def _read(folder: Path, launched: float, warm_up: int) -> Timing:
    ranks = [json.loads(path.read_text()) for path in sorted(folder.iterdir(), key=lambda path: int(path.stem))]
    marks = ranks[0]["steps"]  # The ranks wait for each other in every step, so one rank's clock serves.
    timed = [(now[0] - before[0], now[1], now[3]) for before, now in pairwise(marks[warm_up - 1 :]) if not now[2]]
    evaluations = [seconds for seconds in (*(mark[2] for mark in marks), ranks[0]["last_evaluation"]) if seconds]
    if not timed:
        raise RunFailed("no update was left to time, as an evaluation came before each. Use a smaller --batch-size.")
    return Timing(
        start_up=max(rank["first_batch"] for rank in ranks) - launched,
        steps=[seconds for seconds, _, _ in timed],
        waiting=fmean(waited for _, waited, _ in timed),
        evaluation=fmean(evaluations or [0.0]),
        memory=[rank["memory"] for rank in ranks],
        gpu_memory=[rank["gpu_memory"] for rank in ranks],
        weights=[rank["weights"] for rank in ranks],
        recording=[seconds for _, _, seconds in timed],
    )
