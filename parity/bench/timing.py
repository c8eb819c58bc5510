"""One timed run of each side."""

import json
import tempfile
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from parity.bench.turns import finish, relay
from parity.console import say, short
from parity.errors import RunFailed
from parity.launch.files.footprint import Care
from parity.launch.sides import Side
from parity.launch.watched import Places, Watched
from parity.record.config import RecordConfig, TimingConfig, Turns
from parity.storage import remove

_WARM_UP = 5


class Mark(NamedTuple):
    """One update on one rank."""

    ended: float
    waited: float
    evaluated: float
    """Seconds of evaluation since the update before."""
    recording: float
    fetched: int
    """Examples that came from DataLoaders."""
    given: int
    """Examples in the first model call of each backward pass."""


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
    recording: list[float]
    """Seconds of each timed update that were spent in the recorder, if it ran."""


@dataclass(frozen=True)
class Timer:
    out: Path
    """Logs go to `out/logs`."""
    ranks: int
    warm_up: int | None
    timeout: float
    take_turns: bool
    """Whether the sides stay in memory together and alternate every few updates, or run one after another."""
    care: Care | None = None
    """For users' commands, which are ended from outside after `stop_after` updates, and undone."""
    stop_after: int | None = None

    def time(self, sides: Mapping[str, Side], traces: Mapping[str, Path] | None = None) -> dict[str, Timing]:
        """A side that is named in `traces` is recorded too, so that the recorder's cost can be measured."""
        work, launched = self.out / "timed", {}

        def start(name: str, turns: Turns | None) -> Watched:
            folder, trace = work / name / "timings", (traces or {}).get(name)
            for made in filter(None, (folder, trace)):
                made.mkdir(parents=True)
            timing = TimingConfig(str(folder), turns, self.stop_after if self.care else None)
            config = RecordConfig(timing=timing, trace=str(trace or ""), rerun=self.care is not None)
            log = self.out / "logs" / (f"{name}.log" if self.care else f"{name}-{self.ranks}.log")
            launched[name] = time.time()
            return Watched(sides[name], Places.beside(work / name / "out", log), config, self.care, (work, log))

        work.mkdir()
        if self.take_turns:
            relay([partial(start, name) for name in sides], self.ranks, work, self.timeout)
        else:
            for name in sides:
                with closing(start(name, None)) as side:
                    finish(side, self.timeout, side.end_if_stopped)
        timings = {
            name: _read(sides[name].label, work / name / "timings", launched[name], self.warm_up) for name in sides
        }
        for kept in work.glob("*/out-displaced"):
            kept.rename(place := tempfile.mkdtemp(prefix="displaced-", dir=self.out))
            say(f"Files changed during a timed run, by what is not known. That was undone, and kept in {short(place)}.")
        remove(work)
        return timings


def _read(label: str, folder: Path, launched: float, warm_up: int | None) -> Timing:
    ranks = [json.loads(path.read_text()) for path in sorted(folder.iterdir(), key=lambda path: int(path.stem))]
    if not ranks or ranks[0]["failed"]:
        reason = ranks[0]["failed"][0] if ranks else "no optimizer's step was seen"
        raise RunFailed(f"{label} cannot be timed: {reason}.")
    by_rank = [[Mark(*step) for step in rank["steps"]] for rank in ranks]
    marks = by_rank[0]  # The ranks wait for each other in every step, so one rank's clock serves.
    timed = [n for n in range(warm_up or default_warm_up(len(marks)), min(map(len, by_rank))) if not marks[n].evaluated]
    evaluations = [seconds for seconds in (*(mark.evaluated for mark in marks), ranks[0]["last_evaluation"]) if seconds]
    if not timed:
        raise RunFailed(
            f"{label} has no update to time: each was in the warm-up, or came straight after an evaluation."
        )
    loaded = any(mark.fetched for mark in marks[1:])
    # A loader may fetch ahead, into the update before. The model's count serves wherever it counts the same thing.
    given = not loaded or any(mark.fetched == mark.given > 0 for mark in marks)
    return Timing(
        start_up=max(rank["first_batch"] for rank in ranks) - launched,
        steps=[marks[n].ended - marks[n - 1].ended for n in timed],
        waiting=fmean(marks[n].waited for n in timed) if loaded else None,
        examples=fmean(sum(own[n].given if given else own[n].fetched for own in by_rank) for n in timed),
        evaluation=fmean(evaluations or [0.0]),
        memory=[rank["memory"] for rank in ranks],
        gpu_memory=[rank["gpu_memory"] for rank in ranks],
        weights=[rank["weights"] for rank in ranks],
        recording=[marks[n].recording for n in timed],
    )
