"""The global random streams: torch's, the model's GPU's, Python's and NumPy's."""

from __future__ import annotations

import random
import sys
from typing import Any

import torch

from ...trace.format import hexed
from ..devices import PLACEMENT
from ..digest.digests import digests, of_text


def torch_states() -> list[torch.Tensor]:
    return [each.get_state() for each in (torch.default_generator, *PLACEMENT.streams().values())]


class Streams:
    """The state of each stream at one moment."""

    def __init__(self) -> None:
        self.states: dict[str, Any] = {"torch": torch.default_generator.get_state(), "python": random.getstate()}
        self.states.update({name: stream.get_state() for name, stream in PLACEMENT.streams().items()})
        if hasattr(numpy := sys.modules.get("numpy.random"), "get_state"):
            state = numpy.get_state()  # type: ignore[union-attr]
            if isinstance(state, tuple):
                # As text, since older releases of torch cannot load bytes from the tape with `weights_only`.
                self.states["numpy"] = (state[0], state[1].tobytes().hex(), *state[2:])

    def moved_until(self, later: Streams) -> list[str]:
        """The streams that were drawn from between this moment and `later`. The others cannot have mattered."""
        pairs = ((name, state, later.states.get(name, state)) for name, state in self.states.items())
        return [name for name, a, b in pairs if not (torch.equal(a, b) if torch.is_tensor(a) else a == b)]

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
