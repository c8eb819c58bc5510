"""Runs several sides as a relay: one trains for a few updates while the others wait.

A machine's speed drifts by more than backends differ, over seconds. Short turns give every side the same machine.
Each rank has a named pipe, and waits on it for a byte from the same rank of the side before.
"""

import contextlib
import os
import select
from collections.abc import Callable, Iterator
from pathlib import Path

from parity.errors import RunFailed
from parity.launch.process import supervise
from parity.launch.watched import Watched
from parity.record.config import Turns

Start = Callable[[Turns | None], Watched]
"""Launches a side, given its place in the relay."""


def finish(side: Watched, timeout: float, tick: Callable[[], None] = lambda: None) -> None:
    supervise([side.job], timeout, tick)
    _require_success(side)


def _require_success(side: Watched) -> None:
    if failure := side.failure():
        raise RunFailed(f"{side.side.label} {failure}")


@contextlib.contextmanager
def _pipe(path: str) -> Iterator[int]:
    os.mkfifo(path)
    descriptor = os.open(path, os.O_RDWR)  # Held open, or a byte would be lost while no rank is reading.
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def relay(starts: list[Start], ranks: int, folder: Path, timeout: float) -> None:
    """Every side must make the same number of updates. However this returns, none of their processes is left."""
    names = [str(folder / f"turn-{place}") for place in range(len(starts))]
    timeout *= len(starts)  # A side makes no progress while it waits.
    sides: list[Watched] = []

    def watch() -> None:
        for side in sides:
            if not side.job.running(timeout):
                _require_success(side)

    with contextlib.ExitStack() as stack:
        pipes = [[stack.enter_context(_pipe(f"{name}-{rank}")) for rank in range(ranks)] for name in names]
        for place, start in enumerate(starts):
            for pipe in pipes[place] if place else ():  # Start-up takes a turn too, so that it can be timed.
                while not select.select([pipe], [], [], 0.1)[0]:
                    watch()
                os.read(pipe, 1)
            sides.append(start(Turns(wait=names[place], wake=names[(place + 1) % len(names)])))
            stack.callback(sides[-1].close)
        for side, following in zip(sides, [*pipes[1:], []], strict=True):
            finish(side, timeout, watch)
            for pipe in following:
                os.write(pipe, b".")
