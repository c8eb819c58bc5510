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
from parity.launch import tasks
from parity.launch.bars import Bars
from parity.launch.files.footprint import FilePolicy
from parity.launch.process import Job, supervise
from parity.launch.recording import Recording
from parity.launch.sides import Side
from parity.launch.tasks import Task
from parity.launch.watched import Places
from parity.storage import CLAIM, new_run_folder
from parity.trace.reader import Trace
from parity.trace.schema import Manifest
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


def _beside(trace: Path, task: Task | None, suffix: str) -> Path:
    """A folder, which the tasks of one step share."""
    if task is None:
        return _free_name(trace, suffix, folder=True)
    with task.lock:
        if not (note := task.folder / suffix).exists():
            note.write_text(_free_name(trace, suffix, folder=True).name)
        return trace.with_name(note.read_text())


def _log(trace: Path, task: Task | None) -> Path:
    if task is None:
        return _free_name(trace, ".log")
    folder = _beside(trace, task, ".logs")
    (folder / CLAIM).touch()  # Or each task would take the others' logs for files that its script left.
    return folder / f"{task.number}.log"


def _start(side: Side, trace: Path, task: Task | None, rules: Rules, transparent: bool) -> Recording:
    # A run that is cut short is not the user's own.
    saved = _beside(trace, task, ".files") if rules.max_steps else None
    policy = FilePolicy([], rules.starts.shared, bool(saved), saved=saved) if saved or not transparent else None
    # Not in the temporary folder, which ranks on other machines do not share.
    scratch = Path(tempfile.mkdtemp(prefix=".parity-", dir=trace.parent))
    (scratch / CLAIM).touch()  # Or another task's view would hold a copy of it.
    places = Places(_beside(trace, task, ".out"), None if transparent else _log(trace, task), scratch)
    config = replace(rules.sparse(rules.config), transparent=transparent)
    return Recording(side, trace, places, config, policy, own=task.own if task else None)


def _finish(recording: Recording, task: Task | None) -> Trace | None:
    """None while other tasks run on."""
    with task.lock if task else contextlib.nullcontext():
        recording.close()
        trace = recording.finish(failure := recording.failure())
        if task is None:
            return trace
        if failure and trace.log:
            say(f"Task {task.number}: {recording.side.label} {failure}")
        if not task.gather():
            return None
    with contextlib.suppress(OSError):
        recording.places.work.rmdir()
    return Trace.open(task.trace)


def claim(side: Side, out: Path | None) -> tuple[Path, Task | None]:
    """The trace's folder, and under srun our place among those that share it."""
    task = tasks.join(out, Manifest(side.label, side.words, "running", ranks=[], metrics=0))
    return task.trace if task else new_run_folder(out, "record").resolve(), task


def record(side: Side, trace: Path, rules: Rules, task: Task | None = None) -> tuple[Trace | None, Path | None, bool]:
    """The trace, unless other tasks run on; the log; and whether the command failed."""
    say(f"Running {side.label}")
    recording = _start(side, trace, task, rules, transparent=False)
    try:
        with Bars() as bars:

            def tick() -> None:
                bars.show(side.label, recording.updates, rules.max_steps)
                recording.end_if_stopped()

            supervise([recording.job], rules.timeout, tick)
    except BaseException:
        recording.close()
        raise
    log = recording.places.log
    return _finish(recording, task), log.parent if log and task else log, recording.manifest.status == "failed"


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


def record_transparently(side: Side, trace: Path, rules: Rules, task: Task | None = None) -> tuple[Trace | None, int]:
    """The trace, if it is complete, and the command's status: negative for a signal."""
    jobs: list[Job] = []
    with _forwarding(jobs) as early:
        recording = _start(side, trace, task, rules, transparent=True)
        jobs.append(recording.job)
        for number in early:
            recording.job.forward(number, to_all=False)
        recording.job.wait_unhurried()
        try:
            return _finish(recording, task), recording.job.status or 0
        except (OSError, UsageError) as error:
            say(f"parity: the trace could not be completed: {error}")
            return None, recording.job.status or 0
