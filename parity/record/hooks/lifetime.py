"""How recording ends: at exit, at a fork, at the update limit, or when the recorder itself fails."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util
import os
import sys
import time
import traceback
import weakref
from typing import Any, Protocol

from torch.nn.parallel import DistributedDataParallel

from .. import context
from ..config import RecordConfig
from ..guard import Hook
from ..session import Session
from ..torch_guard import TorchGuard

_SECONDS_TO_HOLD = 60


class Watcher(Protocol):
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
    def __init__(self, recorder: Watcher) -> None:
        self.recorder, self.guard = recorder, TorchGuard(self.failed)
        self.hold = recorder.config.hold
        self.guard.stop = self.stop_if_due
        for builds in ("__init__", "__setstate__"):
            self.guard.wrap(DistributedDataParallel, builds, _free_its_group_last)
        os.register_at_fork(after_in_child=self.forked)
        atexit.register(self.exiting)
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
        in_a_loader = any(name.startswith("torch.utils.data") for name in context.running_modules())
        if in_a_loader or self.recorder.session.start:
            self.guard.on, self.recorder.ended, self.recorder.due_to_stop = False, True, False
            self.hold = False
        else:
            self.recorder.session = Session(self.recorder.config)

    def exiting(self) -> None:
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
