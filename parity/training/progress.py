"""A run's bookkeeping: where it stands, what is due, and what it reports. Rank 0 writes, and the launcher shows it."""

import csv
import json
import os
import struct
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from parity.launch.bars import Bars
from parity.storage import atomically
from parity.training.plan import Plan

EVENTS = "progress.jsonl"


@dataclass
class RunPosition:
    update: int = 0
    epoch: int = 0
    batch: int = 0
    """Batches of this epoch that each rank has trained on."""
    epoch_loss: float = 0.0
    """Summed over those batches, on all ranks."""
    recent_loss: float = 0.0
    recent_batches: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    """The metrics of each finished epoch."""


def _float32(value: float) -> float:
    """Backends average in different ways, and agree to float32's precision."""
    return value if abs(value) > 3e38 else struct.unpack("f", struct.pack("f", value))[0]


class Progress:
    def __init__(self, plan: Plan, position: RunPosition) -> None:
        self.plan, self.position, self.writes = plan, position, os.environ.get("RANK", "0") == "0"
        self.log_folder = Path(plan.out, "logs", f"from-{position.update}")
        """Where this stretch of the run puts its framework's logs."""
        recipe = plan.recipe
        left = (recipe.epochs - position.epoch) * plan.epoch_updates - -(-position.batch // recipe.accumulate)
        limits = [position.update + left, recipe.max_steps, plan.schedule_length if recipe.decay else None]
        self.last_update = min(limit for limit in limits if limit is not None)
        self._metrics: dict[str, float] = {}
        self._since = time.perf_counter()

    @property
    def finished(self) -> bool:
        return self.position.update >= self.last_update

    @property
    def epoch_done(self) -> bool:
        return self.position.batch == self.plan.epoch_batches

    @property
    def loss_due(self) -> bool:
        return self.position.update % self.plan.loss_steps == 0

    @property
    def save_due(self) -> bool:
        """At the end of an epoch or of the run, save after evaluating: a resumed run then never owes an evaluation."""
        steps = self.plan.save_steps
        return bool(self.plan.checkpoints and (self.finished or (steps and self.position.update % steps == 0)))

    def started(self) -> None:
        self._since = time.perf_counter()

    def batch_done(self) -> None:
        self.position.batch += 1
        self.position.recent_batches += 1

    def update_done(self) -> None:
        self.position.update += 1
        self._event(update=self.position.update, of=self.last_update)

    def alive(self) -> None:
        """Shows the launcher that a long evaluation has not stalled."""
        self._event()

    def add_loss(self, total: float) -> None:
        """Count the loss, summed over all ranks, of the batches since the last call."""
        self.position.epoch_loss += total
        self.position.recent_loss += total

    def recent_loss(self) -> dict[str, float]:
        """The row to log every `loss_steps` updates."""
        position = self.position
        mean = _float32(position.recent_loss / (position.recent_batches * self.plan.recipe.ranks))
        position.recent_loss, position.recent_batches = 0.0, 0
        self._event(line=f"update {position.update}: mean loss {mean:.6g}")
        return {"epoch": position.epoch + 1, "train_loss": mean}

    def evaluated(self, metrics: dict[str, float], predictions: list[Any] | None) -> dict[str, float]:
        """Note an evaluation, and close the epoch if it is over. Returns the row to log."""
        position, expected = self.position, self.plan.prepared.validation
        assert metrics["examples"] == expected, f"evaluated {metrics['examples']} of {expected}"
        metrics = {name: _float32(float(value)) for name, value in metrics.items()} | {"examples": expected}
        row = {f"val_{name}": value for name, value in metrics.items()}
        if position.batch:
            epoch, train_loss = position.epoch + 1, position.epoch_loss / (position.batch * self.plan.recipe.ranks)
        else:  # Resumed with nothing left to train.
            epoch, train_loss = position.epoch, position.history[-1]["train_loss"]
        metrics["train_loss"] = _float32(train_loss)
        for name in self.plan.workload.best:
            metrics[f"best_{name}"] = max(entry[name] for entry in [*position.history, metrics] if name in entry)
        seconds, self._since = time.perf_counter() - self._since, time.perf_counter()
        figures = ", ".join(f"{name.replace('_', ' ')} {value:.6g}" for name, value in metrics.items())
        self._event(line=f"epoch {epoch}, update {position.update}: {figures}, {seconds:.1f} s")
        if self.writes and (path := os.environ.get("PARITY_METRICS")):
            with open(path, "a") as file:
                listed = {"predictions": predictions} if predictions else {}
                print(json.dumps({"update": position.update, **metrics, **listed}), file=file)
        if self.epoch_done:
            position.history.append(
                {"epoch": epoch, "update": position.update, **metrics, "seconds": round(seconds, 2)}
            )
            position.epoch, position.batch, position.epoch_loss = epoch, 0, 0.0
        self._metrics = metrics
        return {"epoch": epoch, "epoch_train_loss": metrics["train_loss"], **row}

    def close(self) -> None:
        """Write the result. Call it last, once the loggers are flushed."""
        if self.writes:
            _merge_logs(Path(self.plan.out))
            result = {"updates": self.position.update, "metrics": self._metrics, "epochs": self.position.history}
            with atomically(Path(self.plan.out, "result.json")) as scratch:
                scratch.write_text(json.dumps(result | self.plan.describe()))

    def _event(self, **event: Any) -> None:
        if self.writes:
            with open(Path(self.plan.out, EVENTS), "a") as file:
                print(json.dumps(event), file=file)


def _merge_logs(out: Path) -> None:
    """Joins the CSV logs of a run's stretches, one for each resume, into one `metrics.csv`."""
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


class ProgressDisplay(Bars):
    """Shows a run's progress file in the terminal."""

    def __init__(self, plan: Plan, label: str, quiet: bool) -> None:
        super().__init__(quiet)
        self.path, self.label, self.read = Path(plan.out, EVENTS), label, 0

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
