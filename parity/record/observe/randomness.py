"""The global random streams: torch's, CUDA's, Python's and NumPy's."""

from __future__ import annotations

import random
import sys
from typing import Any

import torch

from ...trace.format import hexed
from ..digest.digests import digests, of_text


def torch_states() -> list[torch.Tensor]:
    return [torch.default_generator.get_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]


class Streams:
    """The state of each stream at one moment."""

    def __init__(self) -> None:
        self.states: dict[str, Any] = {"torch": torch.default_generator.get_state(), "python": random.getstate()}
        if torch.cuda.is_initialized():
            self.states["cuda"] = torch.cuda.get_rng_state()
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
    if "cuda" in states and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(states["cuda"])
    if "numpy" in states and "numpy.random" in sys.modules:
        kind, keys, *rest = states["numpy"]
        keys = sys.modules["numpy"].frombuffer(bytes.fromhex(keys), "uint32")
        sys.modules["numpy.random"].set_state((kind, keys, *rest))


def scramble(seed: int) -> None:
    """Put the CPU streams in a state that depends only on `seed`."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(seed)
