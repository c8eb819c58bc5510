"""Attaches the recorder to torch. Hooks call through unchanged, and the recorder's faults never reach the script."""

from __future__ import annotations

from ..config import RecordConfig
from ..guard import Guard
from ..intervene.nudging import Nudging
from ..recorder import Recorder
from . import backward, events, forward, loading, operations, restoring, saving, setup, steps, zero
from .lifetime import Lifetime


def install(config: RecordConfig) -> Guard:
    recorder = Recorder(config)
    guard = Lifetime(recorder).guard
    for part in (forward, backward, steps, events, loading, saving, restoring, setup, zero):
        part.attach(guard, recorder)
    if config.tape or config.measures:
        from . import taped

        taped.attach(guard, recorder)
    if config.perturb_start is not None:
        recorder.companion = Nudging(recorder)
    if config.operations:
        operations.attach(recorder)
    return guard
