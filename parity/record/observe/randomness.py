"""Random generators: the global streams of torch, each GPU, Python and NumPy, and those that a loader holds."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import itertools
import json
import multiprocessing
import os
import random
import sys
import types
from collections.abc import Iterator
from typing import Any, Callable

import torch

from ...trace.format import Record, hexed
from ..config import RecordConfig
from ..devices import PLACEMENT
from ..digest.tensors import digests, of_text

_DEPTH, _WIDTH, _MOST_BYTES, _MOST_DRAWS = 4, 32, 1 << 20, 128
_MOST_OBJECTS = 20_000


def torch_states() -> list[torch.Tensor]:
    return [torch.default_generator.get_state(), *PLACEMENT.random_states().values()]


def drawn_since(states: list[torch.Tensor]) -> bool:
    return not all(map(torch.equal, states, torch_states()))


def _same(a: Any, b: Any) -> bool:
    return a is b or bool(a == b if type(a) is tuple else torch.equal(a, b))


class _NumPy:
    """get_state takes as long as a tiny update, so the generator's memory is first asked whether it has moved."""

    _STATE_BYTES = 624 * 4 + 4
    _memory: bytes | None = None
    _state: Any = None

    def state(self, numpy: Any) -> Any:
        generator = numpy.mtrand._rand._bit_generator
        if type(generator) is not numpy.MT19937:
            return None
        memory = ctypes.string_at(generator.ctypes.state_address, self._STATE_BYTES)
        if memory != self._memory or self._state[3]:  # A spare Gaussian is drawn without moving it.
            kind, keys, *rest = numpy.get_state()
            # As text, since older releases of torch cannot load bytes from the tape with `weights_only`.
            self._memory, self._state = memory, (kind, keys.tobytes().hex(), *rest)
        return self._state


_NUMPY = _NumPy()


class Streams:
    """The state of each stream at one moment."""

    _latest: dict[str, Any] = {}
    """A state that has not moved is shared, since thousands of calls may wait to be sorted."""

    def __init__(self) -> None:
        states: dict[str, Any] = {"torch": torch.default_generator.get_state(), "python": random.getstate()}
        states.update(PLACEMENT.random_states())
        if hasattr(numpy := sys.modules.get("numpy.random"), "get_state") and (state := _NUMPY.state(numpy)):
            states["numpy"] = state
        for name, state in self._latest.items():
            if name in states and _same(states[name], state):
                states[name] = state
        self.states = Streams._latest = states

    def moved_until(self, later: Streams) -> list[str]:
        """The streams that were drawn from between this moment and `later`. The others cannot have mattered."""
        pairs = ((name, state, later.states.get(name, state)) for name, state in self.states.items())
        return [name for name, a, b in pairs if not _same(a, b)]

    def digests(self, names: list[str]) -> dict[str, str]:
        states = {name: self.states[name] for name in names if name in self.states}
        return {name: hexed(digests([s])[0] if torch.is_tensor(s) else of_text(s)) for name, s in states.items()}


def restore_streams(states: dict[str, Any]) -> None:
    torch.set_rng_state(states["torch"])
    random.setstate(states["python"])
    PLACEMENT.set_random_states(states)
    if "numpy" in states and "numpy.random" in sys.modules:
        kind, keys, *rest = states["numpy"]
        keys = sys.modules["numpy"].frombuffer(bytes.fromhex(keys), "uint32")
        sys.modules["numpy.random"].set_state((kind, keys, *rest))


def _kind(value: Any) -> str | None:
    """None for anything but a generator. By its type, since isinstance would run the code of a lazy proxy."""
    numpy = sys.modules.get("numpy.random")
    if numpy and issubclass(type(value), (numpy.RandomState, numpy.Generator)):
        return "legacy" if isinstance(value, numpy.RandomState) else "numpy"
    return "torch" if issubclass(type(value), torch.Generator) else "python" if type(value) is random.Random else None


def _state(value: Any) -> Any:
    """None for anything but a generator."""
    kind = _kind(value)
    if kind == "torch":
        return value.get_state().tolist()
    if kind == "legacy":
        return [getattr(part, "tolist", lambda part=part: part)() for part in value.get_state()]
    return value.getstate() if kind == "python" else value.bit_generator.state if kind else None


def _set_state(generator: Any, state: Any) -> None:
    kind = _kind(generator)
    if kind == "numpy":
        generator.bit_generator.state = state
    elif kind == "python":
        generator.setstate(state)
    else:
        generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu") if kind == "torch" else tuple(state))


def _seed(generator: Any, seed: int) -> None:
    kind = _kind(generator)
    if kind == "numpy":
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        (generator.manual_seed if kind == "torch" else generator.seed)(seed)


def held_generators(*owners: Any) -> list[Any]:
    """Those that these objects can reach, through their attributes, closures and the globals of their code."""
    streams = (
        torch.default_generator,
        vars(random)["_inst"],
        getattr(sys.modules.get("numpy.random.mtrand"), "_rand", 0),
    )
    queue, seen, found = list(owners), set(map(id, streams)), []
    for value in itertools.islice(queue, _MOST_OBJECTS):
        if id(value) in seen or issubclass(type(value), (type, type(sys), torch.Tensor, str, int, float)):
            continue
        seen.add(id(value))
        if _kind(value):
            found.append(value)
        elif type(value) is types.FunctionType:
            queue += [each for each in list(value.__globals__.values()) if _kind(each)]
            queue += [*(value.__closure__ or ()), *map(value.__globals__.get, value.__code__.co_names)]
        else:
            queue += gc.get_referents(value)[:_WIDTH]
            queue += [getattr(type(value), name, None) for name in ("__getitem__", "__call__")]
    return found


@contextlib.contextmanager
def seeded(seed: int, held: list[Any], on_device: bool) -> Iterator[Callable[[], bool]]:
    """For a while, generators depend only on `seed`. Gives a function that tells whether any has moved since.

    A GPU's is left alone unless it is asked for, since seeding it would change the masks of cuDNN's RNN dropout.
    """
    streams, states = Streams(), list(map(_state, held))
    try:
        torch.default_generator.manual_seed(seed)
        if on_device:
            PLACEMENT.seed(seed)
        random.seed(seed)
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed(seed)
        for place, generator in enumerate(held):
            _seed(generator, of_text((seed, place)) >> 32)  # Or two of one kind would draw the same numbers.
        start, starts = Streams(), list(map(_state, held))
        yield lambda: bool(start.moved_until(Streams())) or repr(starts) != repr(list(map(_state, held)))
    finally:
        restore_streams(streams.states)
        for generator, state in zip(held, states):
            _set_state(generator, state)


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
    """What a loader has drawn for the first batch of a pass. A worker tells its parent, through a file."""
    after = generators(fetcher)
    owner = multiprocessing.parent_process() if worker else multiprocessing.current_process()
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
