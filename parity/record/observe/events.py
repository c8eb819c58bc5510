"""What a loop does in each update, in order: clearing, backward, unscaling, clipping, stepping and averaging."""

from __future__ import annotations

from typing import Any

from ...trace.format import Record
from .. import context

_KEPT = 32
"""So many from each end of a long update."""


class Events:
    def __init__(self) -> None:
        self._now: list[list[Any]] = []
        self._own: set[str] = set()
        self._told: dict[Any, Any] = {}

    def note(self, name: str, optimizer: int | None = None) -> None:
        self.claim(name)
        event = [name, context.where(), optimizer]
        if [event] != self._now[-1:]:
            self._now.append(event)
            del self._now[_KEPT:-_KEPT]

    def claim(self, name: str) -> None:
        """Note whether the script does this itself, or leaves it to a framework."""
        if name not in self._own and (frame := context.caller()) and context.is_the_users(frame):
            self._own.add(name)

    def take(self, optimizer: int) -> Record:
        """What has changed since this optimizer's last update."""
        news = {}
        for name, key, value in (("events", optimizer, self._now), ("own", None, sorted(self._own))):
            if self._told.get(key) != value:
                news[name] = self._told[key] = value
        self._now = []
        return news
