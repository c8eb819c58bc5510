"""A command and everything that it starts, watched for progress and ended as one, and the error that it ended with."""

import contextlib
import json
import math
import os
import re
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from parity.console import clipped, say, short
from parity.errors import UsageError
from parity.launch import reaper
from parity.trace.secrets import masked, secrets_in

SRUN = "srun"
_SECONDS_TO_EXIT, _SECONDS_TO_CANCEL = 2, 30
_SECONDS_FOR_STRAGGLERS = 20
_SECONDS_FOR_A_SAVE = 300
_ERROR = re.compile(
    r"^(?:\[rank(\d+)\]: ?)?((?:[\w.]*(?:Error|Exception|Failed|Interrupt)\b|error|\S*python[\d.]*): ?.*|\w+Error)$",
    re.M,
)
_ROOT_CAUSE = re.compile(r"Root Cause.*?rank\s*: (\d+).*?exitcode\s*: (-?\d+)", re.S)
# What the other ranks and the launcher say once one rank has gone.
_ECHOES = re.compile(r"ChildFailedError|SignalException|Connection (closed|reset) by peer|ProcessRaisedException")
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def die_with_parent(number: int) -> None:
    """Have the kernel send this process a signal when its parent dies, even of SIGKILL. Linux only."""
    reaper.prctl(reaper.PR_SET_PDEATHSIG, int(number))


@dataclass(frozen=True)
class Command:
    words: list[str]
    env: dict[str, str] = field(default_factory=dict)
    """Set on top of our own environment."""
    cwd: Path | None = None
    orphaned: int = signal.SIGTERM
    """The signal that it gets if we die first."""
    grace: float = _SECONDS_TO_EXIT
    """Seconds that it has to exit after SIGTERM."""
    scratch: tuple[str, ...] = ()
    """Folders of ours to remove after it, if we die first."""

    @property
    def wrapped(self) -> bool:
        """Whether it starts with a program that is not Python's, such as a shell, whose writes we cannot follow."""
        return not Path(self.words[0]).name.startswith(("python", "torchrun", "accelerate", "deepspeed", "fabric"))


def lives(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _ending(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
    return f"was killed by {name}" + (", perhaps for want of memory" if -status == signal.SIGKILL else "")


def _errors(log: str) -> list[re.Match[str]]:
    return [match for match in _ERROR.finditer(log) if not _ECHOES.search(match[2])]


def _explain(log: str, status: int, folder: Path, secrets: list[str]) -> str:
    """The error that ended a job, from the end of its log."""
    errors, who = _errors(log), ""
    if root := _ROOT_CAUSE.search(log):
        who, status = f"rank {root[1]} ", int(root[2])
        errors = [match for match in errors if match[1] == root[1]] or errors
    # Without torchrun's word for it, a kill may be Lightning's launcher answering another rank's error.
    if errors and not (root and status in (-signal.SIGKILL, -signal.SIGSEGV)):
        rank, message = errors[-1].groups()
        message = masked(re.sub("^(RunFailed|UsageError|error): ", "", message[:4000]), secrets)
        message = clipped(message, 400).rstrip(". ")
        return f"{f'rank {rank} ' if rank else who}failed: {message}"
    full = " (the disk is full)" if shutil.disk_usage(folder).free < 1 << 16 else ""
    return f"{who}{_ending(status)}{full}"


class Job:
    def __init__(
        self,
        command: Command,
        log: Path | None,
        progress: Callable[[], object],
        lingers: Callable[[], bool] = lambda: False,
    ) -> None:
        """`progress` returns a value that changes while the job is getting on. With no `log`, it has our terminal.

        `lingers` says whether its children still have work to finish once the command itself has exited.
        """
        self.log, self.progress, self.lingers, self._grace = log, progress, lingers, command.grace
        self._secrets = secrets_in(command.words, command.env)
        self.status: int | None = None
        self.stalled: float | None = None
        self.stopped = False
        self.seconds = 0.0
        self._family: set[psutil.Process] = set()
        self._mark: object = None
        self._exited: float | None = None
        self._started = self._moved = self._counted = time.monotonic()
        self.on_family: Callable[[list[psutil.Process]], None] = lambda family: None
        self.seconds_since_a_save: Callable[[], float] = lambda: math.inf
        if log:
            log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") if log else contextlib.nullcontext() as file:
            self._log_start = file.tell() if file else 0
            self._channel, theirs = socket.socketpair()
            with theirs:
                theirs.set_inheritable(True)
                self._reaper = psutil.Popen(
                    [sys.executable, "-IS", reaper.__file__, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL if log else None,
                    stdout=file,
                    stderr=file,
                    close_fds=log is not None,
                    pass_fds=[theirs.fileno()] if log else [],
                    start_new_session=True,
                )
        self._news = selectors.PollSelector()
        self._news.register(self._channel, selectors.EVENT_READ)
        orders = reaper.Orders(
            words=command.words,
            env=os.environ | ({"PYTHONUNBUFFERED": "1"} if log else {}) | command.env,
            cwd=str(command.cwd) if command.cwd else None,
            orphaned=int(command.orphaned),
            grace=command.grace,
            scratch=list(command.scratch),
        )
        reaper.send(self._channel, orders)
        self.pid = self._hear()
        if not isinstance(self.pid, int):
            self._release()
            raise UsageError(f"cannot start {command.words[0]}: {self.pid or 'its parent process has died'}.")
        self._count_family()

    def _hear(self) -> Any:
        """The reaper's next message, or None if it has died."""
        line = b""
        with contextlib.suppress(ConnectionError):
            while not line.endswith(b"\n") and (byte := self._channel.recv(1)):
                line += byte
        return json.loads(line or "null")

    def _has_exited(self) -> bool:
        if self.status is None and self._news.select(0):
            self._take_status()
        return self.status is not None

    def _take_status(self) -> None:
        if self.status is None:
            status = self._hear()
            self.status = -signal.SIGKILL if status is None else status

    def _release(self) -> None:
        self._reaper.wait()
        self._channel.close()

    def running(self, timeout: float) -> bool:
        if self.seconds:
            return False
        now = time.monotonic()
        if (mark := self.progress()) != self._mark:
            self._mark, self._moved = mark, now
        if now - self._counted > 0.5:
            self._count_family()
        if self._has_exited():
            self._exited = self._exited or now
            waiting = now - max(self._exited, self._moved) < _SECONDS_FOR_STRAGGLERS
            if not (self.status == 0 and waiting and self.lingers() and self._alive()):
                self.end()
        elif now - self._moved > timeout:
            self.stalled = timeout
            self.end()
        return not self.seconds

    def stop(self) -> None:
        """End the job on purpose."""
        self.stopped = not self._has_exited()
        self.end()

    def kill(self) -> None:
        """End it with no chance to run anything more, not even a shell's trap."""
        self._count_family()
        self.stopped = not self._has_exited()
        self._kill()
        self.end()

    def _kill(self) -> None:
        """A killed srun leaves its tasks running. Given SIGTERM it kills them, while all else is held still."""
        sruns = []
        for member in self._family:
            with contextlib.suppress(psutil.Error):
                sruns += [member] if member.name() == SRUN else []
        try:
            if sruns:
                self._signal(signal.SIGSTOP)
            for member in sruns:
                with contextlib.suppress(psutil.Error):
                    member.terminate()
                    member.resume()
            deadline = time.monotonic() + _SECONDS_TO_CANCEL
            while any(lives(member.pid) for member in sruns) and time.monotonic() < deadline:
                time.sleep(0.02)
        finally:
            self._signal(signal.SIGKILL)

    def end(self) -> None:
        if self.seconds:
            return
        elapsed = time.monotonic() - self._started
        self._count_family()
        try:
            self.let_a_save_finish()
            self._signal(signal.SIGTERM)
            deadline = time.monotonic() + self._grace
            while self._alive() and time.monotonic() < deadline:
                self.let_a_save_finish()
                time.sleep(0.02)
        finally:
            self._signal(signal.SIGKILL)
            reaper.send(self._channel, None)
            self._take_status()
            self._release()
            self.seconds = elapsed

    def let_a_save_finish(self) -> None:
        """A checkpoint may be several files, so a quiet second is best. A script that never has one gets less."""
        begun, told = time.monotonic(), False
        while self._alive() and not self.stalled and (waited := time.monotonic() - begun) < _SECONDS_FOR_A_SAVE:
            quiet = self.seconds_since_a_save()
            if quiet > 1 or (quiet and waited > 5):
                return
            if waited > 2 and not told:
                say("Waiting for the script to finish saving. Ctrl-C ends it at once.")
                told = True
            time.sleep(0.02)

    def forward(self, number: int, to_all: bool) -> None:
        """Pass a signal on to the command, or to all that is left of it."""
        if self.seconds:
            return
        if to_all or self._has_exited():
            self._count_family()
            self._signal(number)
        else:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def wait_unhurried(self) -> None:
        """Until the command and its ranks have ended by themselves. Anything else that it leaves is let be."""
        while not self._has_exited() or (self._alive() and self.progress() is not None and self.lingers()):
            if time.monotonic() - self._counted > 0.5:
                self._count_family()
            time.sleep(0.1)
        with contextlib.suppress(psutil.Error):
            self._reaper.kill()
        self._release()
        self.seconds = time.monotonic() - self._started

    def _count_family(self) -> None:
        # torchrun gives each rank a session of its own, so the process group is not the whole family.
        self._counted = time.monotonic()
        with contextlib.suppress(psutil.Error):
            self._family.update(self._reaper.children(recursive=True))
        self.on_family(list(self._family))
        reaper.send(self._channel, self._pids())

    def _pids(self) -> list[int]:
        self._family = {member for member in self._family if member.is_running()}
        return [member.pid for member in self._family]

    def _alive(self) -> bool:
        for member in list(self._family):
            with contextlib.suppress(psutil.Error):
                if member.is_running() and member.status() != psutil.STATUS_ZOMBIE:
                    return True
            self._family.discard(member)
        return False

    def _signal(self, number: int) -> None:
        reaper.signal_once(self.pid, self._pids(), number)

    def error(self) -> str | None:
        """The class of the error that ended it."""
        errors = _errors(self.log_tail())
        found = re.match(r"[\w.]+", errors[-1][2]) if errors else None
        return found[0] if found else None

    def log_tail(self) -> str:
        if self.log is None:
            return ""
        with self.log.open("rb") as file:
            file.seek(max(self._log_start, self.log.stat().st_size - (1 << 18)))
            return _COLOURS.sub("", file.read().decode(errors="replace"))

    def failure(self) -> str | None:
        """What went wrong, with the log's path; None if nothing did."""
        if self.log is None:
            return f"exited with status {self.status}" if self.status else None
        if self.stalled:
            return f"made no progress for {self.stalled:g} s (--timeout), and was ended. Log: {short(self.log)}"
        if self.stopped or not self.status:
            return None
        return f"{_explain(self.log_tail(), self.status, self.log.parent, self._secrets)}. Log: {short(self.log)}"


def supervise(jobs: Sequence[Job], timeout: float, tick: Callable[[], None] = lambda: None) -> None:
    """Wait for every job. However this returns, none of their processes is left."""
    try:
        while sum(job.running(timeout) for job in jobs):
            tick()
            time.sleep(0.1)
    finally:
        with contextlib.ExitStack() as stack:
            for job in jobs:
                stack.callback(job.end)
