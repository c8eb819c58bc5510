"""Ray ends its workers with SIGKILL, which would leave each trace without its end. So they are asked to end it first.

Each worker that uses a model has a file, named by its job and its actor. Whoever is about to kill it writes there.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any, Callable

from .guard import Guard, Hook

_ASKED, _DONE = "asked", "done"
_SECONDS_TO_END, _SECONDS_TO_RETURN, _POLL = 60, 2, 0.1


def _ask(folder: Path, pattern: str) -> None:
    files = [file for file in folder.glob(pattern) if not file.read_text()]
    for file in files:
        file.write_text(_ASKED)
    deadline = time.monotonic() + _SECONDS_TO_END
    while time.monotonic() < deadline and any(file.read_text() == _ASKED for file in files):
        time.sleep(_POLL)


def ask_before_killing(ray: Any, folder: Path) -> None:
    """In every process that imports Ray. If this fails, the traces are cut short, and say so."""
    guard, internals = Guard(lambda error: None), sys.modules.get("ray._private.worker")
    if not internals:  # A module of the user's that has this name.
        return

    def kill(actor: Any, **kwargs: Any) -> Hook:
        _ask(folder, f"*-{actor._actor_id.hex()}-*")
        yield

    def disconnect(*args: Any, **kwargs: Any) -> Hook:
        if internals.global_worker.mode == ray.SCRIPT_MODE:
            _ask(folder, f"{internals.global_worker.current_job_id.hex()}-*")
        yield

    guard.wrap(ray, "kill", kill)
    guard.wrap(internals, "disconnect", disconnect)


def _is_idle() -> bool:
    """A worker that is killed in the middle of a task has not finished. Its result may be out before it is back."""
    deadline, main = time.monotonic() + _SECONDS_TO_RETURN, threading.main_thread().ident or 0
    while not (idle := sys._current_frames()[main].f_code.co_name == "main_loop") and time.monotonic() < deadline:
        time.sleep(_POLL)
    return idle


def end_when_asked(folder: Path, end: Callable[[], None]) -> None:
    """Does nothing outside a worker of Ray's."""
    internals = sys.modules.get("ray._private.worker")
    if not internals or (worker := internals.global_worker).mode != internals.WORKER_MODE:
        return
    folder.mkdir(exist_ok=True)
    file = folder / f"{worker.current_job_id.hex()}-{worker.actor_id.hex()}-{os.urandom(4).hex()}"
    file.touch()

    def done() -> None:
        with contextlib.suppress(OSError):
            file.write_text(_DONE)

    def serve() -> None:
        with contextlib.suppress(OSError):  # The recording is over.
            while file.read_text() != _ASKED:
                time.sleep(_POLL)
            if _is_idle():
                end()
        done()

    atexit.register(done)
    threading.Thread(target=serve, daemon=True).start()
