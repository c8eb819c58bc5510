"""What the launcher adds to a trace: how the command ended, and the metrics that the script reported."""

import json
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from parity.storage import atomically
from parity.trace.format import FORMAT, PORTABLE_VERSION, Record, encode
from parity.trace.reader import MANIFEST, MAX_LINE_BYTES, METRICS
from parity.trace.schema import Manifest

_REQUIRED = ("n", "ranks", "metrics", "command", "label")
_TIMING = re.compile(r"(.*[_./ ])?(seconds|secs|time|timestamp|runtime|elapsed|duration|per_second|throughput)")


def encode_manifest(manifest: Manifest) -> bytes:
    facts = {name: value for name, value in msgspec.to_builtins(manifest).items() if value or name in _REQUIRED}
    facts["version"] = PORTABLE_VERSION if manifest.every else manifest.version  # So that older releases refuse it.
    # The version comes first, where a reader finds it even if it cannot read the rest.
    return encode({"n": 0, "kind": "run", "format": FORMAT, "version": facts["version"], **facts})


def write_manifest(trace: Path, manifest: Manifest) -> None:
    with atomically(trace / MANIFEST) as scratch:
        scratch.write_bytes(encode_manifest(manifest))


def _digest(value: Any) -> str:
    if isinstance(value, float) and abs(value) < 3e38:
        value = struct.unpack("f", struct.pack("f", value))[0]
        value = int(value) if value.is_integer() else value
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def _flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _metrics_record(values: dict[str, Any]) -> Record:
    """Numbers stay. Text and lists, which may hold examples, become digests. Of a timing, only the name stays."""
    record: Record = {"numbers": {}, "others": {}, "detail": {}}
    for name, value in _flatten(values):
        if _TIMING.fullmatch(name.lower()):
            record["detail"][name] = ""
            continue
        if isinstance(value, int | float):
            record["numbers"][name] = value
            continue
        items = [_digest(item) for item in (value if isinstance(value, list) else [value])]
        record["others"][name] = [len(items), _digest(items)]
        record["detail"][name] = "".join(item[:4] for item in items[:1_000_000])
    return record


def take_metrics(reported: Path, trace: Path) -> tuple[int, int | None]:
    """Copy a script's JSON lines into the trace. Returns their count, and the first line that is not a JSON object."""
    if not reported.exists():
        return 0, None
    count = 0
    with reported.open("rb") as source, (trace / METRICS).open("wb") as target:
        for number, line in enumerate(iter(lambda: source.readline(MAX_LINE_BYTES), b""), 1):
            if not line.strip():
                continue
            try:
                record = _metrics_record(json.loads(line))
            except (ValueError, AttributeError, RecursionError):
                return count, number
            target.write(encode({"n": count, "kind": "metrics", **record}))
            count += 1
    return count, None
