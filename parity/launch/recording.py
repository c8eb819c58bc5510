"""Runs one side with the recorder inside it, follows its trace as that is written, and completes it."""

import contextlib
import os
import time
from collections import deque
from dataclasses import replace
from pathlib import Path

from parity.console import say, short, some
from parity.launch.checkout import state_of
from parity.launch.files.footprint import NATIVE, STRAY, FilePolicy
from parity.launch.sides import Side
from parity.launch.watched import Places, Watched
from parity.record.config import RecordConfig
from parity.record.files.journal import FETCHED, OWN
from parity.storage import remove
from parity.trace.format import decode
from parity.trace.manifest import take_metrics, write_manifest
from parity.trace.reader import Trace
from parity.trace.schema import End, Manifest, Start

_ABORT_NOTE = "a rank aborted in gloo's teardown, after its work was done. Call destroy_process_group before exit."
_SECONDS_OF_GRACE = 5
"""A short run is let finish, so that its report has whole curves."""


def _same_version(imported: str, expected: str) -> bool:
    """torch adds its build, such as +cu128, to a version whose wheel may name none."""
    (mine, _, build), (theirs, _, other) = imported.partition("+"), expected.partition("+")
    return mine == theirs and (build == other or not (build and other))


class Recording(Watched):
    """Call `close` however it ends, and then `finish` for the trace."""

    def __init__(
        self,
        side: Side,
        trace: Path,
        places: Places,
        config: RecordConfig,
        policy: FilePolicy | None = None,
        leads: bool = True,
        own: Path | None = None,
    ) -> None:
        """Where other launchers record into `trace` too, this one's manifest and metrics go to its `own` folder."""
        self.trace, self._leads, self._own = trace, leads, own or trace
        self.manifest = manifest = Manifest(side.label, side.words, "running", ranks=[], metrics=0)
        manifest.max_steps, manifest.every = config.max_steps, config.every
        manifest.finish, manifest.inference = config.finish, config.inference
        manifest.deterministic = config.deterministic
        if side.checkout and side.checkout.commit:
            manifest.commit = side.checkout.commit
        elif side.users:
            manifest.commit, manifest.dirty = state_of(side.command(places.work).cwd or Path.cwd())
        trace.mkdir(parents=True, exist_ok=True)
        if leads:
            write_manifest(self._own, manifest)
        folders = (config.measures, *(part.folder for part in (config.tape, config.operations, config.values) if part))
        ours = (trace, *map(Path, filter(None, (places.log, *folders))))
        try:
            super().__init__(side, places, replace(config, trace=str(trace)), policy, ours)
        except BaseException:
            remove(places.scratch)
            raise
        self._bad_metrics: int | None = None

    def _salvage(self) -> None:
        if self._leads:
            self.manifest.metrics, self._bad_metrics = take_metrics(self.scratch / "metrics.jsonl", self._own)

    def close(self) -> None:
        super().close()
        if saved := self.files and self.files.policy.saved:
            with contextlib.suppress(OSError):
                saved.rmdir()
            if saved.exists():
                say(f"What {self.side.label} wrote is in {short(saved)}")
        if self._own != self.trace:  # Another launcher's script may yet write to its {out}.
            return
        with contextlib.suppress(OSError):
            self.places.work.rmdir()
            if self.places.work.parent == self.trace.parent / "work":
                self.places.work.parent.rmdir()

    def finish(self, failure: str | None) -> Trace:
        """`failure` may quote the log, which can hold anything, so the trace keeps only how the run ended."""
        job, manifest, trace = self.job, self.manifest, Trace.open(self.trace)
        manifest.status, manifest.ranks = "finished", list(trace.ranks)
        self._note_files()
        if failure:
            manifest.status, manifest.error = "failed", job.error()
            manifest.failure = (
                f"made no progress for {job.stalled:g} s" if job.stalled else f"failed with status {job.status}"
            )
        elif job.stopped and not self.all_ended("stopped") and not self.held:
            manifest.status = "halted"
        else:
            manifest.blind += self._wrong_versions(trace)
            if self._bad_metrics:
                manifest.blind.append(
                    f"its metrics, as line {self._bad_metrics} of PARITY_METRICS is not a JSON object"
                )
            if job.status and self.all_ended("finished") and not job.stopped:
                manifest.notes.append(_ABORT_NOTE)
        manifest.blind += sorted({pulse["failure"] for pulse in self.pulses.values() if "failure" in pulse})
        if self.side.checkout and trace.ranks and not failure and not job.stopped:
            found = self.footprint
            wrong, unseen = self.side.checkout.judge(found.modules, found.reached, found.bypassed)
            manifest.blind, manifest.unseen = manifest.blind + wrong, manifest.unseen + unseen
        write_manifest(self._own, manifest)
        trace = Trace.open(self.trace)
        return replace(trace.amended(failure=failure), log=job.log) if failure else trace

    def _shown(self, path: str) -> str:
        """Without the folders above the working directory."""
        roots = [self.cwd.resolve(), *([self.side.checkout.root] if self.side.checkout else [])]
        return next(
            (str(Path(path).relative_to(root)) for root in roots if Path(path).is_relative_to(root)), Path(path).name
        )

    def _note_files(self) -> None:
        """A file that an earlier start wrote can reach the numbers if it is read before a model's last call."""
        footprint, manifest = self.footprint, self.manifest
        last_call = max((pulse["called"] for pulse in self.pulses.values()), default=0) or float("inf")
        unsure: list[str] = []
        for path, (kind, when) in footprint.reads.items():
            feeds = kind not in (FETCHED, STRAY) and (when < last_call or kind not in (OWN, NATIVE))
            (manifest.leftovers if feeds else unsure).append(self._shown(path))
        del manifest.leftovers[64:]
        if unsure:
            manifest.unseen.append(f"how {some(unsure)} came about: it was read as an earlier start left it")
        if unwatched := sorted(map(self._shown, footprint.unwatched - footprint.reads.keys())):
            manifest.unseen.append(
                f"any use of {some(unwatched)}, which an earlier start left by means that are not watched"
            )
        if footprint.others:
            names = sorted(set(map(os.path.basename, footprint.others)))
            manifest.unseen.append(f"the other files written: {some(names)}")
        if footprint.failure:
            manifest.blind.append(f"its use of files (the recorder failed: {footprint.failure})")
        if self.files and self.files.view and self.files.view.shortfall:
            manifest.notes.append(self.files.view.shortfall)
        if self.side.users and not self.files:
            manifest.unseen.append("any use of a stale cache, which --transparent does not watch")

    def _wrong_versions(self, trace: Trace) -> list[str]:
        expected, problems = self.side.expects, []
        for rank, part in trace.ranks.items() if expected else ():
            found = {name: v for line in part if isinstance(line, Start | End) for name, v in line.versions.items()}
            problems += [
                f"{name} {version}, as rank {rank} imported {found[name]} instead"
                for name, version in expected.items()
                if not _same_version(found.get(name, version), version)
            ]
            if self.side.must_import and not expected.keys() & found.keys():
                problems.append(f"{' or '.join(expected)}, which rank {rank} never imported")
        return problems[:2]


class _Weights:
    def __init__(self, trace: Path) -> None:
        self.path, self.read = trace / "rank-0.jsonl", 0
        self.digests: deque[str | None] = deque()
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
                    self.digests.append(None if record.get("unread") else record["weights"]["digest"])
                elif record["kind"] == "start":
                    self.scheme = record.get("digests")


class Divergence:
    """Tells when the weights of two runs have parted."""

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
            if len({a.digests.popleft(), b.digests.popleft()} - {None}) == 2 and a.scheme == b.scheme:
                self.since = time.monotonic()
        return (
            self.since is not None
            and updates_everywhere > self.update
            and time.monotonic() - self.since > _SECONDS_OF_GRACE
        )
