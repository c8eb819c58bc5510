"""A process's recording from start to end: its trace file, its pulse for the launcher, and how it stops."""

from __future__ import annotations

import atexit
import contextlib
import json
import multiprocessing.util
import os
import sys
import time
import traceback
import weakref
from typing import Any, Callable, Protocol

from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..trace.format import Record
from ..trace.writer import RankWriter
from . import context, ray
from .config import RecordConfig
from .digest.summaries import SCHEME
from .guard import Hook
from .torch_guard import TorchGuard

_SECONDS_BETWEEN_PULSES = 0.25
_SECONDS_TO_HOLD = 60


class Session:
    def __init__(self, config: RecordConfig) -> None:
        self.config = config
        self.writer: RankWriter | None = None
        self.start: Record = {}
        self.setup: Record = {}
        """What hooks have seen of the set-up, for the trace's first line."""
        self.at_first_pulse: Callable[[], None] = lambda: None
        self.forked()

    def forked(self) -> None:
        """Each process has a pulse of its own."""
        self._pulse = os.path.join(self.config.pulse, os.urandom(6).hex())
        self._state: Record = {"updates": 0, "ending": None, "called": 0.0, "time": 0.0, "pid": os.getpid()}

    def open(self, trains: bool = True) -> RankWriter:
        """Not before training begins: launchers import torch too, and a rank is known only once its group is formed."""
        if self.writer is None:
            self.start = context.describe() | ({"digests": SCHEME.name} if SCHEME.folds else {})
            self.start["setup"].update(self.setup)
            self.writer = RankWriter(self.config.trace, self.start["rank"], trains)
            self.writer.write("start", self.start | {"versions": context.versions()})
        return self.writer

    def begin_afresh(self) -> None:
        assert self.writer
        self.writer.empty()
        self.writer.write("start", self.start | {"versions": context.versions()})

    def pulse(self, updates: int, ending: str | None = None) -> None:
        if ending or time.monotonic() - self._state["time"] > _SECONDS_BETWEEN_PULSES:
            self._tell(updates=updates, ending=ending)

    def called(self, updates: int) -> None:
        self._state["called"] = time.monotonic()
        self.pulse(updates)

    def hold(self) -> None:
        self._tell(held=True)

    def fail(self, reason: str) -> None:
        """For what the trace cannot say, since it is the trace that cannot be written."""
        self._tell(failure=reason[:200])

    def _tell(self, **news: object) -> None:
        if not self._state["time"]:
            self.at_first_pulse()
        self._state.update(news, world=self.start.get("world"), time=time.monotonic())
        # Rewritten in place at one length: truncating or renaming a file makes some file systems flush it.
        with contextlib.suppress(OSError):
            descriptor = os.open(self._pulse, os.O_WRONLY | os.O_CREAT)
            try:
                os.write(descriptor, json.dumps(self._state).ljust(448).encode())
            finally:
                os.close(descriptor)


class Observer(Protocol):
    """The recorder, or the stopwatch."""

    config: RecordConfig
    session: Session
    blind: set[str]
    updates: int
    due_to_stop: bool
    ended: bool

    def settle(self) -> None: ...

    def end(self, ending: str) -> None: ...


def _free_its_group_last(ddp: Any, /, *args: Any, **kwargs: Any) -> Hook:
    """Or a script that frees DDP after destroy_process_group can hang there, with its training done.

    A group's last owner waits for gloo's threads, which may need the GIL. DDP's reducer and logger keep the GIL as they
    go, while the group's Python object lets go of it. The group lives no longer for this, as they own it anyway.
    """
    yield
    for owner in filter(None, map(vars(ddp).get, ("reducer", "logger"))):
        weakref.finalize(owner, lambda group: None, ddp.process_group).atexit = False


class Lifetime:
    def __init__(self, recorder: Observer) -> None:
        self.recorder, self.guard = recorder, TorchGuard(self.failed)
        self.hold = recorder.config.hold
        self.guard.stop = self.stop_if_due
        for builds in ("__init__", "__setstate__"):
            self.guard.wrap(DistributedDataParallel, builds, _free_its_group_last)
        os.register_at_fork(after_in_child=self.forked)
        atexit.register(self.exiting)
        recorder.session.at_first_pulse = lambda: ray.end_when_asked(recorder.config.ray, self.about_to_be_killed)
        # multiprocessing's forked children skip atexit, and run its own finalizers instead.
        multiprocessing.util.register_after_fork(
            self, lambda own: multiprocessing.util.Finalize(None, own.exiting, exitpriority=0)
        )

    def failed(self, error: Exception) -> None:
        recorder = self.recorder
        if isinstance(error, OSError) and error.strerror:
            recorder.session.fail(f"update {recorder.updates + 1} onwards (a write failed: {error.strerror})")
        else:
            recorder.blind.add(f"update {recorder.updates + 1} onwards (the recorder failed: {type(error).__name__})")
        traceback.print_exception(type(error), error, error.__traceback__)

    def stop_if_due(self) -> None:
        recorder = self.recorder
        if recorder.due_to_stop and not recorder.ended:
            self.guard.run(recorder.end, "stopped")
            if recorder.ended:  # Not if this is a hook that our own code set off.
                self.guard.on = False
                raise SystemExit(0)

    def forked(self) -> None:
        # A loader's worker must stay silent. Any other child of a process that has not trained may become a rank.
        if context.in_a_loader() or self.recorder.session.start:
            self.guard.on, self.recorder.ended, self.recorder.due_to_stop = False, True, False
            self.hold = False
        else:
            self.recorder.session.forked()

    def about_to_be_killed(self) -> None:
        """A detached actor lives on all the same, and may be given more to do."""
        self.hold = False
        self.exiting()
        register_optimizer_step_post_hook(lambda *_: self.recorder.session.fail("the updates after its Ray job ended"))

    def exiting(self) -> None:
        # Python leaves the exception that ended the script here.
        error = getattr(sys, "last_value", None)
        self.guard.run(self.recorder.settle)
        self.guard.on = True  # After a failure too: the end of the trace is where it is reported.
        with contextlib.suppress(Exception):
            if self.recorder.session.start and context.grouped():
                # Lets gloo's threads finish with their last tensors. Racing the interpreter's exit, they abort it.
                time.sleep(0.1)
        self.guard.run(self.recorder.end, type(error).__name__ if error else "finished")
        self.guard.on = False
        if self.hold and self.recorder.updates and not error:
            # The launcher kills the job now, before a wrapper can go on to copy or publish what this rerun has saved.
            self.recorder.session.hold()
            time.sleep(_SECONDS_TO_HOLD)
