"""The points at which a tape takes part in a recording. A plain recording has this companion, which does nothing."""

from __future__ import annotations

from typing import Any

import torch

from ..trace.format import Record
from .observe.calls import Call
from .observe.entries import Entry
from .observe.loaders import Pass


class Companion:
    def __init__(self, recorder: Any) -> None:
        self.recorder = recorder

    def starting_values(self, entries: list[Entry]) -> None:
        """These tensors are about to be read as the run's initial ones."""

    def fetched(self, source: Pass, iterator: Any, value: Any, indices: list[int] | None) -> tuple[Any, Any, Record]:
        """A loader made a batch. Returns the batch to hand out, its indices, and what to record with it."""
        return value, indices, {}

    def between_batches(self) -> None:
        """After a fetch, a backward pass or an update."""

    def calling(self, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """A model is about to be called. May return other args and kwargs to call it with."""

    def called(self, call: Call, outputs: list[torch.Tensor], last: Any) -> None:
        """That call has returned, and has been recorded. `last` is the output of its last layer with weights."""

    def scoring(self, output: torch.Tensor, target: torch.Tensor, outside: bool) -> Any:
        """One of torch's loss functions is about to be called, maybe `outside` any model. May return another target."""

    def backward_done(self, calls: list[Call], entries: list[Entry]) -> Record:
        """Returns what to record with this micro-batch."""
        return {}

    def clipping(self) -> None:
        """One of torch's clipping functions is about to be called."""

    def stepping(self, entries: list[Entry]) -> None:
        """The gradients have been recorded, and the optimizer is about to use them."""

    def settings(self, optimizer: Any) -> None:
        """Its rates and settings have been recorded, and it is about to use them."""

    def stepped(self, entries: list[Entry]) -> Record:
        """The new weights and buffers have been recorded. Returns what to record with this update."""
        return {}

    def stops(self) -> bool:
        """Whether to end the script after this update."""
        return False
