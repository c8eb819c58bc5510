"""Opens a trace folder or a baseline file, and streams its records as the types of `schema`."""

import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from parity.console import short
from parity.errors import UsageError
from parity.trace.format import FORMAT, PORTABLE_VERSION, Record, decode, encode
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


def _refuse_a_newer(version: object, path: Path) -> None:
    if isinstance(version, int) and version > PORTABLE_VERSION:
        raise UsageError(
            f"{short(path)} has trace format version {version}, which is newer than this release reads "
            f"({PORTABLE_VERSION}). Upgrade Parity."
        )


def _reformatted(line: bytes) -> Record | None:
    """A line that a formatter has written again. With its keys sorted, its checksum can no longer be worked out."""
    with suppress(ValueError):
        if isinstance(record := json.loads(line), dict) and record.keys() >= {"crc", "kind", "n"}:
            resorted, checksum = list(record) == sorted(record), record.pop("crc")
            return record if resorted or json.loads(encode(record))["crc"] == checksum else None
    return None


def _decode(line: bytes, path: Path, number: int) -> Record:
    _refuse_what_git_left(line, path, number)
    if version := _VERSION.search(line[:200]):  # A newer format's lines may not decode at all.
        _refuse_a_newer(int(version[1]), path)
    try:
        try:
            return decode(line)
        except ValueError as error:
            if (record := _reformatted(line)) is None:
                raise damaged(path, number, error) from None
    except RecursionError:
        raise damaged(path, number, "it is nested too deeply") from None
    _refuse_a_newer(record.get("version"), path)
    return record


def _lines(path: Path, offset: int = 0) -> Iterator[bytes]:
    """With any line ends. A block at a time: two runs may have more ranks than a process may have files open."""
    while True:
        with path.open("rb") as file:
            file.seek(offset)
            text, block, end = io.TextIOWrapper(file, "latin-1", newline=""), [], offset + _BLOCK_BYTES
            while offset < end and (line := text.readline(MAX_LINE_BYTES)):
                block.append(line.encode("latin-1"))
                offset += len(line)
        if not block:
            return
        yield from block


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
        for count, line in enumerate(islice(_lines(self.path, self.offset), self.lines)):
            number = self.first_line + count
            try:
                record = _decode(line, self.path, number)
            except UsageError:
                if line.endswith((b"\n", b"\r")) or len(line) == MAX_LINE_BYTES:
                    raise
                return  # Cut short in mid-line; the missing end record says so.
            if record.get("n") != count:
                raise damaged(self.path, number, "a record is missing or repeated")
            yield record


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
    widened: "Trace | None" = None
    """In a portable baseline: the same run with every float in float64."""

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
    lines, offset, number = _lines(path), 0, 1
    while (line := next(lines, b"")) or not traces:
        offset, line = offset + len(line), line.removeprefix(b"\xef\xbb\xbf")
        if traces and not line.strip():
            continue
        _refuse_what_git_left(line, path, number)
        if not traces and not (line.startswith(b"{") and b'"crc":' in line):
            raise UsageError(f"{short(path)} is not a trace or a baseline, or is damaged at line 1.")
        manifest = _manifest(line, path, number)
        if manifest.parts is None:
            raise UsageError(f"{short(path)} is one part of a trace. Name the folder that holds it.")
        number += 1
        parts: dict[str, Part[Any]] = {}
        for name in sorted(manifest.parts, key=lambda name: (name == "metrics", len(name), name)):  # As it is written.
            parts[name] = Part(Metrics if name == "metrics" else RankRecord, path, offset, number, manifest.parts[name])
            for line in islice(lines, min(manifest.parts[name], sys.maxsize)):
                _refuse_what_git_left(line, path, number)
                offset, number = offset + len(line), number + 1
        metrics = parts.pop("metrics", None)
        traces.append(Trace(path, manifest, {int(name): part for name, part in parts.items()}, metrics))
    return _with_their_widened(traces, path)


def _with_their_widened(traces: list[Trace], path: Path) -> list[Trace]:
    joined, rest = [], iter(traces)
    for trace in rest:
        facts = trace.manifest
        followed = facts.version >= PORTABLE_VERSION and not (facts.not_widened or facts.every)
        widened = next(rest, None) if followed else None
        if trace.manifest.widened or (followed and not (widened and widened.manifest.widened)):
            raise UsageError(f"{short(path)} is cut short or damaged: it lacks its real run or its widened one.")
        joined.append(replace(trace, widened=widened))
    return joined
