"""Joins the CSV logs of a run's stretches, one for each resume, into one `metrics.csv`."""

import csv
from pathlib import Path

from parity.storage import atomically


def merge_logs(out: Path) -> None:
    stretches = {int(path.parent.name[5:]): path for path in out.glob("logs/from-[0-9]*/metrics.csv")}
    rows: list[dict[str, str]] = []
    for start in sorted(stretches):
        # What a killed stretch logged after its last checkpoint was done again by the next one.
        rows = [row for row in rows if int(row["step"]) <= start]
        with stretches[start].open(newline="") as file:
            whole = (row for row in csv.DictReader(file) if None not in row.values() and row.get("step"))
            new = [{name: value for name, value in row.items() if value} for row in whole]
        rows += [row for row in new if int(row["step"]) > start]
    if not rows:
        return
    names = ["step", "epoch", *sorted({name for row in rows for name in row} - {"step", "epoch"})]
    with atomically(out / "metrics.csv") as scratch, scratch.open("w", newline="") as file:
        writer = csv.DictWriter(file, names)
        writer.writeheader()
        writer.writerows(rows)
