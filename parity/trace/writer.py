"""Writes one process's part of a trace, a whole line at a time, so that a kill loses nothing that was recorded."""

from __future__ import annotations

import os

from .format import FORMAT, VERSION, Record, encode


class RankWriter:
    def __init__(self, folder: str, rank: int, trains: bool) -> None:
        """Only the first process that trains as `rank` gets that rank's file. Others get one that marks them."""
        self.count = 0
        spare = f"{rank}-{os.urandom(4).hex()}.jsonl"
        try:
            self._open(folder, f"rank-{rank}.jsonl" if trains else f"idle-{spare}")
        except FileExistsError:
            self._open(folder, f"extra-{spare}")

    def _open(self, folder: str, name: str) -> None:
        self.descriptor = os.open(os.path.join(folder, name), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)

    def empty(self) -> None:
        os.ftruncate(self.descriptor, os.lseek(self.descriptor, 0, os.SEEK_SET))
        self.count = 0

    def write(self, kind: str, record: Record) -> None:
        header = {"format": FORMAT, "version": VERSION} if self.count == 0 else {}
        line = encode({"n": self.count, "kind": kind, **header, **record})
        start = os.lseek(self.descriptor, 0, os.SEEK_CUR)
        try:
            while line:
                line = line[os.write(self.descriptor, line) :]
        except OSError:
            os.ftruncate(self.descriptor, os.lseek(self.descriptor, start, os.SEEK_SET))
            raise
        self.count += 1
