"""Whether a loader's workers draw the same random numbers. Each tells its parent what its first batch drew."""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import os
import random
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from ...trace.format import Record
from ..digest.digests import of_text
from .randomness import Streams

_DEPTH, _WIDTH, _MOST_BYTES = 4, 32, 1 << 20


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


def _path(settings: Record, process: int | None) -> str:
    return os.path.join(os.path.dirname(settings["pulse"]), f".noise-{process}")


def tell_parent(settings: Record, fetcher: Any, indices: Any, before: dict[str, int]) -> None:
    after, parent = generators(fetcher), multiprocessing.parent_process()
    drawn = {name: [state, after.get(name)] for name, state in before.items() if after.get(name) != state}
    if drawn and parent:
        with open(_path(settings, parent.pid), "a") as file:
            file.write(json.dumps({"of": len(fetcher.dataset), "indices": of_text(indices), "drawn": drawn}) + "\n")


def repeated_noise(settings: Record, training: dict[int | None, str | None]) -> Record | None:
    """A generator that is seeded for each example ends elsewhere for other examples, and so does not count."""
    batches: dict[tuple[Any, ...], set[int]] = defaultdict(set)
    with contextlib.suppress(OSError, ValueError), open(_path(settings, os.getpid())) as file:
        for told in map(json.loads, file.readlines(_MOST_BYTES)):
            for name, states in told["drawn"].items() if told["of"] in training else ():
                batches[(told["of"], name, *states)].add(told["indices"])
    for (size, name, *_), alike in batches.items():
        if len(alike) > 1:
            return {"where": training[size], "generator": name, "workers": len(alike)}
    return None
