"""A process's trace file, and the pulse that tells the launcher how far it has got."""

from __future__ import annotations

import contextlib
import json
import os
import time

from ..trace.format import Record
from ..trace.writer import RankWriter
from . import context
from .config import RecordConfig
from .digest.summaries import SCHEME

_SECONDS_BETWEEN_PULSES = 0.25


class Session:
    def __init__(self, config: RecordConfig) -> None:
        self.config = config
        self.writer: RankWriter | None = None
        self.start: Record = {}
        self._pulse = os.path.join(config.pulse, os.urandom(6).hex())
        self._state: Record = {"updates": 0, "ending": None, "called": 0.0, "time": 0.0, "pid": os.getpid()}

    def open(self, trains: bool, extra: Record) -> RankWriter:
        """Not before training begins: launchers import torch too, and a rank is known only once its group is formed."""
        if self.writer is None:
            self.start = context.describe() | ({"digests": SCHEME.name} if SCHEME.folds else {})
            self.start["setup"].update(extra)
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
        self._state.update(news, world=self.start.get("world"), time=time.monotonic())
        # Rewritten in place at one length: truncating or renaming a file makes some file systems flush it.
        with contextlib.suppress(OSError):
            descriptor = os.open(self._pulse, os.O_WRONLY | os.O_CREAT)
            try:
                os.write(descriptor, json.dumps(self._state).ljust(448).encode())
            finally:
                os.close(descriptor)
