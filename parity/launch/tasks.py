"""One trace from `srun parity record`, which starts Parity once in each task.

The tasks of a step that name one folder share it. None waits for another: each keeps a manifest and metrics of its own
in that folder, and whichever ends last puts them together.
"""

import os
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from filelock import FileLock
from msgspec import structs

from parity.errors import UsageError
from parity.storage import CLAIM, new_run_folder
from parity.trace.format import encode
from parity.trace.manifest import write_manifest
from parity.trace.reader import METRICS, Trace
from parity.trace.schema import Manifest

_TASKS = ".tasks"
_OWN_VIEWS = "any file that one task wrote for another, since each had a view of its own"


@dataclass(frozen=True)
class Task:
    trace: Path
    step: str
    number: int

    @property
    def folder(self) -> Path:
        """Shared by the step's tasks."""
        return self.trace / _TASKS / self.step

    @property
    def own(self) -> Path:
        return self.folder / str(self.number)

    @property
    def lock(self) -> FileLock:
        return _lock(self.trace)

    def _parts(self) -> list[Trace]:
        folders = (folder for folder in self.folder.iterdir() if folder.name.isdigit())
        return [Trace.open(folder) for folder in sorted(folders, key=lambda folder: int(folder.name))]

    def gather(self) -> bool:
        """Writes the trace's manifest, and returns whether every task has ended. Hold the lock."""
        parts = self._parts()
        manifests = [part.manifest for part in parts]
        worst = min(manifests, key=lambda each: ("running", "failed", "halted", "finished").index(each.status))
        lists = {
            name: list(dict.fromkeys(item for each in manifests for item in getattr(each, name)))
            for name in ("ranks", "notes", "blind", "unseen", "leftovers")
        }
        lists["unseen"] += [_OWN_VIEWS] if worst.max_steps and len(parts) > 1 else []
        records = [record for part in parts if part.metrics for record in part.metrics.raw()]
        if records:
            (self.trace / METRICS).write_bytes(b"".join(encode(each | {"n": n}) for n, each in enumerate(records)))
        write_manifest(self.trace, structs.replace(worst, metrics=sum(each.metrics for each in manifests), **lists))
        return worst.status != "running"


def _lock(trace: Path) -> FileLock:
    """Beside the trace, which must be empty when it is claimed."""
    return FileLock(trace.with_name(".parity.lock"))


def join(out: Path | None, running: Manifest) -> Task | None:
    """None unless this process is one of several tasks of a Slurm step."""
    env = os.environ
    if env.get("SLURM_STEP_NUM_TASKS", "1") == "1" or not env.get("SLURM_PROCID", "").isdigit():
        return None
    step = f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
    for trace in [out] if out else (Path("runs", f"record-{step}-{n}") for n in count(1)):
        task = Task(trace.resolve(), step, int(env["SLURM_PROCID"]))
        task.trace.parent.mkdir(parents=True, exist_ok=True)
        with task.lock:
            if task.own.exists() or (not out and (trace / CLAIM).exists() and not task.folder.exists()):
                continue
            if not task.folder.exists():
                new_run_folder(trace, "record")
            task.own.mkdir(parents=True)
            write_manifest(task.own, running)
            task.gather()
        return task
    raise UsageError(f"--out {out} exists and is not an empty folder. Name another, or remove it first.")
