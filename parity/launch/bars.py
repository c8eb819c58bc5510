"""Progress bars in a terminal, and an occasional line anywhere else."""

import sys
import time
from typing import Any, Self

from parity.console import printable, say

_SECONDS_BETWEEN_LINES = 30


class Bars:
    def __init__(self, quiet: bool = False) -> None:
        self.quiet, self.last_line = quiet, time.monotonic()
        self.live: Any = None
        self.tasks: dict[str, int] = {}

    def __enter__(self) -> Self:
        if not self.quiet and sys.stderr.isatty():
            from rich import progress
            from rich.console import Console

            self.live = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TimeElapsedColumn(),
                console=Console(stderr=True),
                transient=True,
                auto_refresh=False,
                redirect_stdout=False,
            )
            self.live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self.live:
            self.live.stop()

    def show(self, label: str, done: int, total: int | None) -> None:
        now = time.monotonic()
        if self.live:
            if label not in self.tasks:
                self.tasks[label] = self.live.add_task(printable(label), total=total)
            self.live.update(self.tasks[label], completed=done, total=total)
            if now - self.last_line > 0.15:
                self.live.refresh()
                self.last_line = now
        elif not self.quiet and now - self.last_line > _SECONDS_BETWEEN_LINES:
            say(f"{label}: update {done}" + (f" of {total}" if total else ""))
            self.last_line = now

    def line(self, text: str) -> None:
        if self.live:
            self.live.console.print(printable(text), markup=False, highlight=False, emoji=False)
        elif not self.quiet:
            say(text)
