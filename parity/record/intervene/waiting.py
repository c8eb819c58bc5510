"""Lets a run train untouched up to its checkpoint, and only then begins to record it with a tape."""

from __future__ import annotations

from typing import Any

from ...trace.format import Record
from ..companion import Companion
from ..observe.loaders import Pass
from ..recorder import Recorder
from .dropout import DROPPED

_FETCHED_AHEAD = 2
"""Updates' worth of batches that a framework may already hold."""


class Waiting(Companion):
    def __init__(self, recorder: Recorder, then: Companion, updates: int) -> None:
        super().__init__(recorder)
        self._then, self._updates = then, updates
        self._limit, recorder.max_steps = recorder.max_steps, None
        DROPPED.off = False

    def fetched(self, source: Pass, iterator: Any, value: Any, indices: list[int] | None) -> tuple[Any, Any, Record]:
        soon = self.recorder.updates >= self._updates - _FETCHED_AHEAD
        return self._then.fetched(source, iterator, value, indices) if soon else (value, indices, {})

    def stops(self) -> bool:
        recorder = self.recorder
        if recorder.updates == self._updates:
            recorder.companion, recorder.max_steps, DROPPED.off = self._then, self._limit, True
            DROPPED.take()
            recorder.begin_afresh()
        return False
