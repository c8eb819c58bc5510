"""Opens a trace folder or a baseline file, and streams its records as the types of `schema`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from parity.console import short
from parity.errors import UsageError
from parity.trace.format import FORMAT, VERSION, Record, decode
from parity.trace.schema import Manifest, Metrics, RankRecord

MANIFEST, METRICS = "trace.json", "metrics.jsonl"
MAX_LINE_BYTES, _BLOCK_BYTES = 64 << 20, 1 << 15
_VERSION = re.compile(rb'"format": ?"%s",\s*"version": ?(\d+)' % FORMAT.encode())

T = TypeVar("T")


def damaged(path: Path, number: int, problem: object) -> UsageError:
    return UsageError(f"{short(path)} is damaged at line {number}: {problem}.")


def _refuse_what_git_left(line: bytes, path: Path, number: int) -> None:
    if line.startswith((b"<<<<<<<", b"=======", b">>>>>>>", b"|||||||")):
        raise UsageError(
            f"{short(path)} has a merge conflict at line {number}. Take either side whole, or write it with --update."
        )
    if line.startswith(b"version https://git-lfs"):
        raise UsageError(f"{short(path)} is a Git LFS pointer at line {number}, not the file itself. Run: git lfs pull")


def _decode(line: bytes, path: Path, number: int) -> Record:
    _refuse_what_git_left(line, path, number)
    version = _VERSION.search(line[:200])
    if version and int(version[1]) > VERSION:
        raise UsageError(
            f"{short(path)} has trace format version {int(version[1])}, which is newer than this release reads "
            f"({VERSION}). Upgrade Parity."
        )
    try:
        return decode(line)
    except ValueError as error:
        raise damaged(path, number, error) from None
    except RecursionError:
        raise damaged(path, number, "it is nested too deeply") from None


def _typed(record: Record, kind: Any, path: Path, number: int) -> Any:
    try:
        return msgspec.convert(record, kind)
    except msgspec.ValidationError as error:
        raise UsageError(
            f"{short(path)} has a record that this release cannot read, at line {number}: {error}. "
            "It is damaged, or comes from a newer Parity."
        ) from None


@dataclass(frozen=True)
class Part(Generic[T]):
    """A run of lines that belong to one rank, or to the metrics."""

    kind: Any
    path: Path
    offset: int = 0
    first_line: int = 1
    lines: int | None = None

    def __iter__(self) -> Iterator[T]:
        for number, record in enumerate(self.raw(), self.first_line):
            yield _typed(record, self.kind, self.path, number)

    def raw(self) -> Iterator[Record]:
        """The lines as they were written, for copying."""
        for count, line in enumerate(islice(self._lines(), self.lines)):
            number = self.first_line + count
            try:
                record = _decode(line, self.path, number)
            except UsageError:
                if line.endswith(b"\n") or len(line) == MAX_LINE_BYTES:
                    raise
                return  # Cut short in mid-line; the missing end record says so.
            if record.get("n") != count:
                raise damaged(self.path, number, "a record is missing or repeated")
            yield record

    def _lines(self) -> Iterator[bytes]:
        """A block at a time: two runs may have more ranks than a process may have files open."""
        offset = self.offset
        while True:
            with self.path.open("rb") as file:
                file.seek(offset)
                block = []
                while file.tell() < offset + _BLOCK_BYTES and (line := file.readline(MAX_LINE_BYTES)):
                    block.append(line)
                offset = file.tell()
            if not block:
                return
            yield from block


@dataclass(frozen=True)
class Trace:
    path: Path
    manifest: Manifest
    ranks: dict[int, Part[RankRecord]]
    metrics: Part[Metrics] | None
    idle: tuple[Part[RankRecord], ...] = ()
    """Processes that ran a model and were not seen to train."""
    extra: int = 0
    """Processes that trained as a rank that another had taken."""
    log: Path | None = None
    """What the run printed. Known only to whoever has just recorded it."""

    @property
    def scheme(self) -> str:
        """How it digests the model's tensors."""
        first = next((record for part in self.ranks.values() for record in islice(part.raw(), 1)), {})
        return str(first.get("digests", "xxh3"))

    @classmethod
    def open(cls, path: Path) -> "Trace":
        """Of a baseline that holds several, the first."""
        if not path.exists():
            raise UsageError(f"{short(path)} does not exist.")
        if path.name == MANIFEST:
            path = path.parent
        if path.is_file():
            return open_baseline(path)[0]
        if not (path / MANIFEST).is_file():
            inside = ", ".join(short(found.parent) for found in sorted(path.glob(f"*/{MANIFEST}"))[:4])
            raise UsageError(
                f"{short(path)} is not a trace: it has no {MANIFEST}." + (f" Try: {inside}" if inside else "")
            )
        with (path / MANIFEST).open("rb") as file:
            manifest = _manifest(file.read(MAX_LINE_BYTES), path / MANIFEST, 1)
        named = ((re.fullmatch(r"rank-(\d+)\.jsonl", file.name), file) for file in path.iterdir())
        files = sorted((int(match[1]), file) for match, file in named if match)
        return cls(
            path,
            manifest,
            {rank: Part(RankRecord, file) for rank, file in files},
            Part(Metrics, path / METRICS) if (path / METRICS).exists() else None,
            tuple(Part(RankRecord, file) for file in path.glob("idle-*.jsonl")),
            len(list(path.glob("extra-*.jsonl"))),
        )

    def amended(self, **facts: Any) -> "Trace":
        """The same trace with other facts in its manifest. The files stay as they are."""
        return replace(self, manifest=msgspec.structs.replace(self.manifest, **facts))


def _manifest(line: bytes, path: Path, number: int) -> Manifest:
    record = _decode(line, path, number)
    if record.get("kind") != "run" and number == 1:
        raise UsageError(f"{short(path)} is one part of a trace. Name the folder that holds it.")
    manifest: Manifest = _typed(record, Manifest, path, number)
    return manifest


def open_baseline(path: Path) -> list[Trace]:
    """The traces in a baseline file: one for a command, and one for each backend for a workload."""
    traces: list[Trace] = []
    with path.open("rb") as file:
        number = 1
        while (line := file.readline(MAX_LINE_BYTES).removeprefix(b"\xef\xbb\xbf")) or not traces:
            if traces and not line.strip():
                continue
            _refuse_what_git_left(line, path, number)
            if not traces and not line.startswith(b'{"crc":'):
                raise UsageError(f"{short(path)} is not a trace or a baseline, or is damaged at line 1.")
            manifest = _manifest(line, path, number)
            if manifest.parts is None:
                raise UsageError(f"{short(path)} is one part of a trace. Name the folder that holds it.")
            number += 1
            parts: dict[str, Part[Any]] = {}
            for name, lines in manifest.parts.items():
                parts[name] = Part(Metrics if name == "metrics" else RankRecord, path, file.tell(), number, lines)
                while number < parts[name].first_line + lines and (line := file.readline(MAX_LINE_BYTES)):
                    _refuse_what_git_left(line, path, number)
                    number += 1
            metrics = parts.pop("metrics", None)
            traces.append(Trace(path, manifest, {int(name): part for name, part in parts.items()}, metrics))
    return traces
