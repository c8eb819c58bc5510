"""Watches two traces as they are written, to tell when the runs' weights have parted."""

import time
from collections import deque
from pathlib import Path

from parity.trace.format import decode

_SECONDS_OF_GRACE = 5
"""A short run is let finish, so that its report has whole curves."""


class _Weights:
    def __init__(self, trace: Path) -> None:
        self.path, self.read = trace / "rank-0.jsonl", 0
        self.digests: deque[str] = deque()
        self.scheme: str | None = None

    def fill(self) -> None:
        if self.digests or not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(self.read)
            for line in file.readlines(1 << 22):
                if not line.endswith(b"\n"):
                    break
                self.read += len(line)
                if (record := decode(line))["kind"] == "update":
                    self.digests.append(record["weights"]["digest"])
                elif record["kind"] == "start":
                    self.scheme = record.get("digests")


class Divergence:
    def __init__(self, a: Path, b: Path) -> None:
        self.sides = _Weights(a), _Weights(b)
        self.update = 0
        self.since: float | None = None

    def settled(self, updates_everywhere: int) -> bool:
        """Whether the weights have parted, and every rank has recorded enough to say why."""
        a, b = self.sides
        if self.since is None:
            a.fill()
            b.fill()
        while self.since is None and a.digests and b.digests:
            self.update += 1
            # Two schemes give the same weights different digests.
            if a.digests.popleft() != b.digests.popleft() and a.scheme == b.scheme:
                self.since = time.monotonic()
        return (
            self.since is not None
            and updates_everywhere > self.update
            and time.monotonic() - self.since > _SECONDS_OF_GRACE
        )
