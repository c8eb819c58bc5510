"""The global random streams: torch's, CUDA's, Python's and NumPy's."""

from __future__ import annotations

import random
import sys
from typing import Any

import torch
from xxhash import xxh3_64_intdigest

from ..trace.format import hexed
from .digests import digests


class Streams:
    """The state of each stream at one moment."""

    def __init__(self) -> None:
        self.states: dict[str, Any] = {"torch": torch.get_rng_state(), "python": random.getstate()}
        if torch.cuda.is_initialized():
            self.states["cuda"] = torch.cuda.get_rng_state()
        if hasattr(numpy := sys.modules.get("numpy.random"), "get_state"):
            state = numpy.get_state()  # type: ignore[union-attr]
            if isinstance(state, tuple):
                self.states["numpy"] = (state[0], state[1].tobytes(), *state[2:])

    def drawn_until(self, later: Streams) -> dict[str, str]:
        """A digest of each stream that moved between this moment and `later`. The others cannot have mattered."""
        moved = {}
        for name, state in self.states.items():
            after = later.states.get(name, state)
            if not (torch.equal(state, after) if torch.is_tensor(state) else state == after):
                moved[name] = hexed(
                    digests([state])[0] if torch.is_tensor(state) else xxh3_64_intdigest(repr(state).encode())
                )
        return moved


def restore(states: dict[str, Any]) -> None:
    torch.set_rng_state(states["torch"])
    random.setstate(states["python"])
    if "cuda" in states and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(states["cuda"])
    if "numpy" in states and "numpy.random" in sys.modules:
        kind, keys, *rest = states["numpy"]
        sys.modules["numpy.random"].set_state((kind, sys.modules["numpy"].frombuffer(keys, "uint32"), *rest))


def scramble(seed: int) -> None:
    """Put the CPU streams in a state that depends only on `seed`."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(seed)
