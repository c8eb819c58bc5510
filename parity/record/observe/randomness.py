"""The global random streams: torch's, the model's GPU's, Python's and NumPy's."""

from __future__ import annotations

import ctypes
import random
import sys
from typing import Any

import torch

from ...trace.format import hexed
from ..devices import PLACEMENT
from ..digest.digests import digests, of_text


def torch_states() -> list[torch.Tensor]:
    return [each.get_state() for each in (torch.default_generator, *PLACEMENT.streams().values())]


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
        for name, stream in PLACEMENT.streams().items():
            states[name] = stream.get_state()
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


def restore(states: dict[str, Any]) -> None:
    torch.set_rng_state(states["torch"])
    random.setstate(states["python"])
    for name, stream in PLACEMENT.streams().items():
        if name in states:
            stream.set_state(states[name])
    if "numpy" in states and "numpy.random" in sys.modules:
        kind, keys, *rest = states["numpy"]
        keys = sys.modules["numpy"].frombuffer(bytes.fromhex(keys), "uint32")
        sys.modules["numpy.random"].set_state((kind, keys, *rest))


def scramble(seed: int) -> None:
    """Put the streams in a state that depends only on `seed`."""
    for stream in (torch.default_generator, *PLACEMENT.streams().values()):
        stream.manual_seed(seed)
    random.seed(seed)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(seed)
