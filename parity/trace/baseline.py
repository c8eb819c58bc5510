"""A trace's summary level as one file, which holds nothing that differs between two runs that did the same."""

from pathlib import Path
from typing import Any

from parity.storage import atomically
from parity.trace.format import encode
from parity.trace.manifest import encode_manifest
from parity.trace.reader import Part, Trace

_DROPPED = ("detail", "where")
_USERS_KEYS = ("numbers", "others", "settings", "versions")


def _summary(value: Any) -> Any:
    if isinstance(value, list):
        return [_summary(item) for item in value]
    if isinstance(value, dict):
        return {
            key: item if key in _USERS_KEYS else _summary(item) for key, item in value.items() if key not in _DROPPED
        }
    return value


def write_baseline(traces: list[Trace], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomically(path.resolve()) as scratch, scratch.open("wb") as file:
        for trace in traces:
            parts: dict[str, Part[Any]] = {str(rank): part for rank, part in trace.ranks.items()}
            if trace.metrics:
                parts["metrics"] = trace.metrics
            counts = {name: sum(1 for _ in part.raw()) for name, part in parts.items()}
            file.write(encode_manifest(trace.amended(notes=[], parts=counts).manifest))
            file.writelines(encode(_summary(record)) for part in parts.values() for record in part.raw())
