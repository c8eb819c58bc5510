"""Runs one side with the recorder inside it, and completes its trace."""

import contextlib
import json
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from uv import find_uv_bin

from parity.launch.process import Job
from parity.launch.sides import Side
from parity.launch.staging import search_path, stage_libraries, stage_recorder
from parity.storage import atomically, remove
from parity.trace.manifest import take_metrics, write_manifest
from parity.trace.reader import Trace
from parity.trace.schema import End, Manifest, Start

_SECONDS_TO_UNWIND = 10
_ABORT_NOTE = "a rank aborted in gloo's teardown, after its work was done. Call destroy_process_group before exit."
_ABORT_AT_EXIT = "terminate called without an active exception"


class Watched:
    """A side's job, with one of the recorder's modules loaded into each of its processes."""

    def __init__(self, side: Side, work: Path, log: Path, settings: dict[str, Any]) -> None:
        self.side, self.scratch = side, work / ".recorder"
        (self.scratch / "pulse").mkdir(parents=True, exist_ok=True)
        settings = {
            "pulse": str(self.scratch / "pulse"),
            "libraries": str(stage_libraries()),
            "installer": [find_uv_bin(), "pip", "install"],
            **settings,
        }
        with atomically(self.scratch / "settings.json") as file:
            file.write_text(json.dumps(settings))
        command = side.command(work)
        env = {
            "PYTHONPATH": search_path(stage_recorder(), then=(os.environ | command.env).get("PYTHONPATH")),
            "PARITY_RECORD": str(self.scratch / "settings.json"),
            "PARITY_METRICS": str(self.scratch / "metrics.jsonl"),
        }
        self.pulses: dict[str, dict[str, Any]] = {}
        self._unwinding: float | None = None
        self.job = Job(replace(command, env=command.env | env), log, self._read_pulses, self._training)

    def _read_pulses(self) -> object:
        with contextlib.suppress(OSError):
            for entry in os.scandir(self.scratch / "pulse"):
                with contextlib.suppress(OSError, ValueError), open(entry) as file:
                    self.pulses[entry.name] = json.load(file)
        return [pulse["time"] for pulse in self.pulses.values()]

    def _ranks(self) -> list[dict[str, Any]]:
        return [pulse for pulse in self.pulses.values() if pulse["world"]]

    def _training(self) -> bool:
        return any(not pulse["ending"] for pulse in self._ranks())

    def all_ended(self, *endings: str) -> bool:
        ranks = self._ranks()
        return bool(ranks) and len(ranks) >= ranks[0]["world"] and all(pulse["ending"] in endings for pulse in ranks)

    @property
    def updates(self) -> int:
        """Updates that every rank has made."""
        return min((pulse["updates"] for pulse in self._ranks()), default=0)

    def end_if_stopped(self) -> None:
        """Once `max_steps` has ended the ranks, a parent that waits for their results must not hold us up."""
        if self.all_ended("stopped"):
            self._unwinding = self._unwinding or time.monotonic()
            if time.monotonic() - self._unwinding > _SECONDS_TO_UNWIND:
                self.job.stop()


class Recording(Watched):
    def __init__(
        self, side: Side, trace: Path, work: Path, log: Path, settings: dict[str, Any], leads: bool = True
    ) -> None:
        self.trace = trace
        trace.mkdir(parents=True, exist_ok=True)
        if leads:
            write_manifest(trace, Manifest(side.label, side.words, "running", ranks=[], metrics=0))
        super().__init__(side, work, log, {"module": "hooks", "trace": str(trace), **settings})

    def failure(self) -> str | None:
        self._read_pulses()
        aborted = self.all_ended("finished") and not self.job.stalled and _ABORT_AT_EXIT in self.job.log_tail()
        return None if aborted or self.all_ended("stopped") else self.job.failure()

    def finish(self, failure: str | None) -> Trace:
        """`failure` may quote the log, which can hold anything, so the trace keeps only how the run ended."""
        job, trace = self.job, Trace.open(self.trace)
        count, bad_line = take_metrics(self.scratch / "metrics.jsonl", self.trace)
        manifest = Manifest(self.side.label, self.side.words, "finished", list(trace.ranks), count)
        if failure:
            manifest.status = "failed"
            manifest.failure = (
                f"made no progress for {job.stalled:g} s" if job.stalled else f"failed with status {job.status}"
            )
        elif job.stopped and not self.all_ended("stopped"):
            manifest.status = "halted"
        else:
            manifest.blind = self._wrong_versions(trace)
            manifest.blind += sorted({pulse["failure"] for pulse in self.pulses.values() if "failure" in pulse})
            if bad_line:
                manifest.blind.append(f"its metrics, as line {bad_line} of PARITY_METRICS is not a JSON object")
            if job.status and self.all_ended("finished") and not job.stopped:
                manifest.notes = [_ABORT_NOTE]
        write_manifest(self.trace, manifest)
        remove(self.scratch)
        with contextlib.suppress(OSError):
            os.removedirs(self.scratch.parent)
        trace = Trace.open(self.trace)
        return replace(trace.amended(failure=failure), log=job.log) if failure else trace

    def _wrong_versions(self, trace: Trace) -> list[str]:
        expected, problems = self.side.expects, []
        for rank, part in trace.ranks.items() if expected else ():
            found = {name: v for line in part if isinstance(line, Start | End) for name, v in line.versions.items()}
            problems += [
                f"{name} {version}, as rank {rank} imported {found[name]} instead"
                for name, version in expected.items()
                if found.get(name, version).partition("+")[0] != version.partition("+")[0]
            ]
            if self.side.must_import and not expected.keys() & found.keys():
                problems.append(f"{' or '.join(expected)}, which rank {rank} never imported")
        return problems[:2]
