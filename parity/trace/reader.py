"""Opens a trace folder or a baseline file, and streams its records."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from parity.console import short
from parity.errors import UsageError
from parity.trace.format import FORMAT, VERSION, Record, decode

MANIFEST, METRICS = "trace.json", "metrics.jsonl"
MAX_LINE_BYTES = 64 << 20
_VERSION = re.compile(rb'"format": ?"%s",\s*"version": ?(\d+)' % FORMAT.encode())


def _decode(line: bytes, path: Path, number: int) -> Record:
    version = _VERSION.search(line[:200])
    if version and int(version[1]) > VERSION:
        raise UsageError(
            f"{short(path)} has trace format version {int(version[1])}, which is newer than this release reads "
            f"({VERSION}). Upgrade Parity."
        )
    try:
        return decode(line)
    except ValueError as error:
        raise UsageError(f"{short(path)} is damaged at line {number}: {error}.") from None


@dataclass(frozen=True)
class Part:
    """A run of lines that belong to one rank, or to the metrics."""

    path: Path
    offset: int = 0
    first_line: int = 1
    lines: int | None = None

    def __iter__(self) -> Iterator[Record]:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            count = 0
            while count != self.lines and (line := file.readline(MAX_LINE_BYTES)):
                number = self.first_line + count
                try:
                    record = _decode(line, self.path, number)
                except UsageError:
                    if line.endswith(b"\n") or len(line) == MAX_LINE_BYTES:
                        raise
                    return  # Cut short in mid-line; the missing end record says so.
                if record["n"] != count:
                    raise UsageError(
                        f"{short(self.path)} is damaged at line {number}: a record is missing or repeated."
                    )
                count += 1
                yield record


@dataclass(frozen=True)
class Trace:
    path: Path
    manifest: Record
    ranks: dict[int, Part]
    metrics: Part | None
    idle: tuple[Part, ...] = ()
    """Processes that ran a model and were not seen to train."""
    extra: int = 0
    """Processes that trained as a rank that another had taken."""

    @classmethod
    def open(cls, path: Path, label: str | None = None) -> "Trace":
        """`label` chooses among the traces of a baseline that holds several."""
        if not path.exists():
            raise UsageError(f"{short(path)} does not exist.")
        if path.name == MANIFEST:
            path = path.parent
        if path.is_file():
            traces = open_baseline(path)
            return next((trace for trace in traces if trace.manifest["label"] == label), traces[0])
        if not (path / MANIFEST).is_file():
            inside = ", ".join(short(found.parent) for found in sorted(path.glob(f"*/{MANIFEST}"))[:4])
            raise UsageError(
                f"{short(path)} is not a trace: it has no {MANIFEST}." + (f" Try: {inside}" if inside else "")
            )
        with (path / MANIFEST).open("rb") as file:
            manifest = _decode(file.read(MAX_LINE_BYTES), path / MANIFEST, 1)
        ranks = {
            int(m[1]): Part(file) for file in path.iterdir() if (m := re.fullmatch(r"rank-(\d+)\.jsonl", file.name))
        }
        metrics = Part(path / METRICS) if (path / METRICS).exists() else None
        idle, extra = tuple(map(Part, path.glob("idle-*.jsonl"))), len(list(path.glob("extra-*.jsonl")))
        return cls(path, manifest, dict(sorted(ranks.items())), metrics, idle, extra)


def open_baseline(path: Path) -> list[Trace]:
    """The traces in a baseline file: one for a command, and one for each backend for a workload."""
    traces: list[Trace] = []
    with path.open("rb") as file:
        number = 1
        while (line := file.readline(MAX_LINE_BYTES).removeprefix(b"\xef\xbb\xbf")) or not traces:
            if traces and not line.strip():
                continue
            if not traces and not line.startswith(b'{"crc":'):
                raise UsageError(f"{short(path)} is not a trace or a baseline, or is damaged at line 1.")
            manifest, parts = _decode(line, path, number), {}
            if "parts" not in manifest:
                problem = (
                    f"is damaged at line {number}"
                    if traces
                    else "is one part of a trace. Name the folder that holds it"
                )
                raise UsageError(f"{short(path)} {problem}.")
            number += 1
            for name, lines in manifest["parts"].items():
                parts[name] = Part(path, file.tell(), number, lines)
                number += sum(bool(file.readline(MAX_LINE_BYTES)) for _ in range(lines))
            metrics = parts.pop("metrics", None)
            traces.append(Trace(path, manifest, {int(name): part for name, part in parts.items()}, metrics))
    return traces
