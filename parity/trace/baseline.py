"""A trace's summary level as one file, which holds nothing that differs between two runs that did the same."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from parity.storage import atomically
from parity.trace.balance import balanced, elements
from parity.trace.format import PORTABLE_VERSION, Record, encode
from parity.trace.manifest import encode_manifest
from parity.trace.reader import Part, Trace
from parity.trace.schema import End, RankRecord, Update, Values

_DROPPED = ("detail", "where")
_USERS_KEYS = ("numbers", "others", "settings", "versions", "data", "inputs", "outputs", "scalars", "ties")


def _summary(value: Any, users_keys: bool = False) -> Any:
    if isinstance(value, list):
        return [_summary(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: item if key in _USERS_KEYS else _summary(item, users_keys=key == "slots")
        for key, item in value.items()
        if users_keys or key not in _DROPPED
    }


def _rank_lines(part: Part[RankRecord]) -> Iterator[Record]:
    """The first gradients and the final weights keep their detail: only that tells apart tensors that start alike."""
    sizes: dict[int, int] = {}
    for record, raw in zip(part, part.raw(), strict=True):
        line = _summary(raw)
        if isinstance(record, Update | End):
            sizes.update(enumerate((elements(tensor.layout) for tensor in record.tensors), len(sizes)))
        if isinstance(record, End):
            line["weights"] = raw["weights"]
            if copies := {key: raw["detail"][key] for key in ("copies", "lookalikes") if getattr(record.detail, key)}:
                line["detail"] = copies
        if isinstance(record, Update):
            stages: dict[str, Values | None] = {
                "gradients": record.gradients,
                "weights": record.weights,
                "buffers": record.buffers,
            }
            for name, values in stages.items():
                if values and values.detail:
                    line[name]["balanced"] = balanced(values.detail.summaries(), sizes, weights=name == "weights")
            if record.update == 1 and record.gradients.detail:
                line["gradients"]["detail"] = raw["gradients"]["detail"]
        yield line


def _in_order(traces: list[Trace]) -> Iterator[Trace]:
    """Only what needs the newer version gets it, so that older releases go on reading the rest."""
    for trace in traces:
        yield trace.amended(version=PORTABLE_VERSION) if trace.widened or trace.manifest.not_widened else trace
        if trace.widened:
            yield trace.widened.amended(version=PORTABLE_VERSION, widened=True)


def write_baseline(traces: list[Trace], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomically(path.resolve()) as scratch, scratch.open("wb") as file:
        for trace in _in_order(traces):
            counts = {str(rank): sum(1 for _ in part.raw()) for rank, part in trace.ranks.items()}
            if trace.metrics:
                counts["metrics"] = sum(1 for _ in trace.metrics.raw())
            file.write(encode_manifest(trace.amended(notes=[], leftovers=[], parts=counts).manifest))
            for part in trace.ranks.values():
                file.writelines(map(encode, _rank_lines(part)))
            file.writelines(encode(_summary(record)) for record in (trace.metrics.raw() if trace.metrics else ()))
