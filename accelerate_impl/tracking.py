"""A CSV tracker, which Accelerate does not ship."""

import csv
from pathlib import Path
from typing import Any

from accelerate.tracking import GeneralTracker, on_main_process


class CsvTracker(GeneralTracker):
    name = "csv"
    requires_logging_directory = False

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.path = folder / "metrics.csv"
        self.columns: list[str] = []
        self.rows: list[dict[str, Any]] = []

    @property
    def tracker(self) -> Path:
        return self.path

    @on_main_process
    def log(self, values: dict[str, float], step: int | None = None, **_: Any) -> None:
        self.rows.append({"step": step, **values})
        new = [name for name in self.rows[-1] if name not in self.columns]
        self.columns += new
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("w" if new else "a", newline="") as file:
            writer = csv.DictWriter(file, self.columns)
            if new:
                writer.writeheader()
            writer.writerows(self.rows if new else self.rows[-1:])
