"""Shows a run's progress file in the terminal."""

import json
from pathlib import Path

from parity.launch.bars import Bars


class Display(Bars):
    def __init__(self, path: Path, label: str, quiet: bool) -> None:
        super().__init__(quiet)
        self.path, self.label, self.read = path, label, 0

    def update(self) -> int:
        """Show what is new. Returns a number that grows while the run makes progress."""
        try:
            with self.path.open("rb") as file:
                file.seek(self.read)
                new = file.read().rpartition(b"\n")[0]
        except FileNotFoundError:
            return 0
        self.read += len(new) + bool(new)
        for event in map(json.loads, new.splitlines()):
            if "line" in event:
                self.line(event["line"])
            elif "update" in event:
                self.show(self.label, event["update"], event["of"])
        return self.read

    def __exit__(self, *exception: object) -> None:
        self.update()
        super().__exit__(*exception)
