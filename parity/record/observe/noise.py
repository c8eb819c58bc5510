"""What a loader draws for the first batch of a pass. A worker tells its parent, through a file."""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import os
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch

from ...trace.format import Record, hexed
from ..config import RecordConfig
from ..digest.digests import of_text
from .randomness import Streams

_DEPTH, _WIDTH, _MOST_BYTES, _MOST_DRAWS = 4, 32, 1 << 20, 128


def _state(value: Any) -> Any:
    """None for anything but a generator."""
    numpy = sys.modules.get("numpy.random")
    if isinstance(value, torch.Generator):
        return value.get_state().tolist()
    if type(value) is random.Random:
        return value.getstate()
    if numpy and isinstance(value, numpy.RandomState):
        return [getattr(part, "tolist", lambda part=part: part)() for part in value.get_state()]
    return value.bit_generator.state if numpy and isinstance(value, numpy.Generator) else None


def _private(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if (state := _state(value)) is not None:
        yield path, state
    elif depth and not isinstance(value, (type, type(sys), torch.Tensor)):
        listed = isinstance(value, (list, tuple))
        parts = enumerate(value[:_WIDTH]) if listed else list(getattr(value, "__dict__", {}).items())[:_WIDTH]
        for name, part in parts:
            yield from _private(part, f"{path}.{name}", depth - 1)


def generators(fetcher: Any) -> dict[str, int]:
    """A digest of each one's state: the global streams, and those that the data set and collate function hold."""
    streams = Streams()
    found = {f"{name}'s global stream": of_text(state) for name, state in streams.digests(list(streams.states)).items()}
    for name in ("dataset", "collate_fn"):
        found.update({path: of_text(state) for path, state in _private(getattr(fetcher, name), name, _DEPTH)})
    return found


def _path(config: RecordConfig, process: int | None) -> str:
    return os.path.join(os.path.dirname(config.pulse), f".noise-{process}")


def note_draws(config: RecordConfig, fetcher: Any, indices: Any, before: dict[str, int], worker: bool) -> None:
    after, owner = (
        generators(fetcher),
        multiprocessing.parent_process() if worker else multiprocessing.current_process(),
    )
    drawn = {
        name: hexed(of_text([state, after.get(name)])) for name, state in before.items() if after.get(name) != state
    }
    if drawn and owner:
        told = {"of": len(fetcher.dataset), "examples": hexed(of_text(indices)), "worker": worker, "drawn": drawn}
        with open(_path(config, owner.pid), "a") as file:
            file.write(json.dumps(told) + "\n")


def first_draws(config: RecordConfig, training: dict[int | None, str | None]) -> list[Record]:
    """Those of the data sets that are trained on."""
    found: list[Record] = []
    with contextlib.suppress(OSError, ValueError), open(_path(config, os.getpid())) as file:
        for told in map(json.loads, file.readlines(_MOST_BYTES)):
            size, drawn = told.pop("of"), told.pop("drawn")
            for name, numbers in drawn.items() if size in training else ():
                found.append(told | {"where": training[size], "generator": name, "numbers": numbers})
    return found[:_MOST_DRAWS]
