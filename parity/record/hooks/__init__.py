"""Attaches the recorder to torch. Hooks call through unchanged, and the recorder's faults never reach the script."""

from __future__ import annotations

from ...trace.format import Record
from ..guard import Guard
from ..intervene.nudging import Nudging
from ..recorder import Recorder
from . import backward, events, forward, loading, operations, restoring, saving, setup, steps, zero
from .lifetime import Lifetime


def install(settings: Record) -> Guard:
    recorder = Recorder(settings)
    guard = Lifetime(recorder).guard
    for part in (forward, backward, steps, events, loading, saving, restoring, setup, zero):
        part.attach(guard, recorder)
    if "tape" in settings or "measures" in settings:
        from . import taped

        taped.attach(guard, recorder)
    if "nudge" in settings:
        recorder.companion = Nudging(recorder)
    if settings.get("operations"):
        operations.attach(recorder)
    return guard
