"""One command, kept as a trace: under our supervision, or as if we were not there."""

import contextlib
import signal
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path

from parity.console import say
from parity.errors import UsageError
from parity.launch.bars import Bars
from parity.launch.files.footprint import FilePolicy
from parity.launch.process import Job, supervise
from parity.launch.recording import Recording
from parity.launch.sides import Side
from parity.launch.watched import Places
from parity.trace.reader import Trace
from parity.verify.rules import Rules

# A terminal sends the first kind to every process of a job, and kill or a scheduler the second to the command.
_TO_ALL = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGWINCH, signal.SIGCONT)
_TO_THE_COMMAND = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU, signal.SIGURG)


def _free_name(trace: Path, suffix: str, folder: bool = False) -> Path:
    """Beside the trace, not inside: a trace is safe to publish, and a script's own output may not be."""
    names = (f"{trace.name}.{number}{suffix}" if number else f"{trace.name}{suffix}" for number in count())
    for path in map(trace.with_name, names):
        with contextlib.suppress(FileExistsError):
            (path.mkdir if folder else path.touch)(exist_ok=False)
            return path
    raise AssertionError


def _places(trace: Path, log: bool) -> Places:
    scratch = Path(tempfile.mkdtemp(prefix="parity-"))
    return Places(_free_name(trace, ".out", folder=True), _free_name(trace, ".log") if log else None, scratch)


def _policy(trace: Path, rules: Rules) -> FilePolicy:
    """A run that is cut short is not the user's own."""
    saved = _free_name(trace, ".files", folder=True) if rules.max_steps else None
    return FilePolicy([], rules.starts.shared, isolated=saved is not None, saved=saved)


def record(side: Side, trace: Path, rules: Rules) -> tuple[Trace, Path | None]:
    """The trace, and the log."""
    say(f"Running {side.label}")
    recording = Recording(side, trace, _places(trace, log=True), rules.config, _policy(trace, rules))
    with Bars() as bars, contextlib.closing(recording):

        def tick() -> None:
            bars.show(side.label, recording.updates, rules.max_steps)
            recording.end_if_stopped()

        supervise([recording.job], rules.timeout, tick)
    return recording.finish(recording.failure()), recording.places.log


@contextlib.contextmanager
def _forwarding(jobs: list[Job]) -> Iterator[list[int]]:
    """Yields the signals that came before there was a job."""
    early: list[int] = []

    def forward(number: int, frame: object) -> None:
        if jobs:
            jobs[0].forward(number, to_all=number in _TO_ALL)
        else:
            early.append(number)

    # One that we were started with ignored, as under nohup, stays so for the command.
    numbers = [number for number in (*_TO_ALL, *_TO_THE_COMMAND) if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, forward) for number in numbers}
    try:
        yield early
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def record_transparently(side: Side, trace: Path, rules: Rules) -> tuple[Trace | None, int]:
    """The trace, unless it could not be completed, and the command's status: negative for a signal."""
    jobs: list[Job] = []
    with _forwarding(jobs) as early:
        policy = _policy(trace, rules) if rules.max_steps else None
        recording = Recording(side, trace, _places(trace, log=False), replace(rules.config, transparent=True), policy)
        jobs.append(recording.job)
        for number in early:
            recording.job.forward(number, to_all=False)
        recording.job.wait_unhurried()
        try:
            recording.close()
            return recording.finish(recording.failure()), recording.job.status or 0
        except (OSError, UsageError) as error:
            say(f"parity: the trace could not be completed: {error}")
            return None, recording.job.status or 0
