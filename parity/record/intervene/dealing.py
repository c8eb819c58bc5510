"""Gives this run another's weights and examples, on any layout, and the weights slightly moved if so asked."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch

from ...trace.format import Record
from ..digest.digests import of_text
from ..digest.sketches import fixed_weights
from ..observe.entries import Entry
from ..observe.loaders import Pass
from ..recorder import Recorder
from .deal import Dealer
from .playback import Playback

_PERIOD = 65_521
_LARGEST_WEIGHT = 1.45


def _moved(size: float, salt: int, whole: torch.Tensor) -> torch.Tensor:
    """Each value times 1 ± up to `size`, by its place in the whole tensor, so that it is the same on any layout."""
    factors = 1 + fixed_weights(_PERIOD, 5, whole.device).roll(salt % _PERIOD) * (size / _LARGEST_WEIGHT)
    flat, rest = whole.view(-1), whole.numel() % _PERIOD
    flat[: len(flat) - rest].view(-1, _PERIOD).mul_(factors)
    flat[len(flat) - rest :].mul_(factors[:rest])
    return whole


class Dealing(Playback):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.move = recorder.config.tape.perturbation if recorder.config.tape else None
        self._dealer: Dealer | None = None

    def change(self, entry: Entry, number: int, stage: str) -> Callable[[torch.Tensor], torch.Tensor] | None:
        """Gradients are moved too, or the rounding in the optimizer's own state would repeat."""
        if not (self.move and entry.kind == "parameter" and entry.tensor.is_floating_point()):
            return None
        update = 0 if stage == "initial" else self.recorder.updates
        return functools.partial(_moved, self.move.size, of_text((self.move.seed, update, stage, number)))

    def fetched(self, source: Pass, iterator: Any, value: Any, indices: list[int] | None) -> tuple[Any, Any, Record]:
        if not (shares := self.plan.resharded.get(source.key)):
            return value, indices, {}
        taped = [(self.tape.get(f"batch{key}", rank), start, stop, size) for rank, key, start, stop, size in shares]
        if any(batch is None for batch, *_ in taped):
            return value, indices, {"off_tape": True}
        self._dealer = self._dealer or Dealer(self.plan.by_index, self.plan.copies)
        random = self.random_fields(source, iterator, indices)
        return self._dealer.deal(iterator, value, taped, random, not source.position)
