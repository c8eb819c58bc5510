"""The points at which a run can be changed as it is recorded. In a plain recording, each does nothing."""

from __future__ import annotations

from typing import Any

import torch

from ..trace.format import Record
from .digest.shards import local
from .observe.calls import Call
from .observe.entries import Entry
from .observe.loaders import LoaderPass

_SHARE = 2e-6
"""Sixteen last places of a float32. One is too few to push across a ReLU's kink all that other kernels may.

It is applied whenever starting values are noted: when a model is met, and again at its first training call.
"""
_WIDENED_SHARE = 2.0**-44
"""256 last places of a float64."""


class Intervention:
    def __init__(self, recorder: Any) -> None:
        self.recorder = recorder

    def starting_values(self, entries: list[Entry]) -> None:
        """These tensors are about to be read as the run's initial ones."""

    def fetched(
        self, source: LoaderPass, iterator: Any, value: Any, indices: list[int] | None
    ) -> tuple[Any, Any, Record]:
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

    def ended(self, finished: bool) -> None:
        """The recording is about to end, after the script has `finished`, or else been stopped or failed."""

    def stops(self) -> bool:
        """Whether to end the script after this update."""
        return False


class Perturbing(Intervention):
    """Moves the starting weights by a little more than another machine's rounding would.

    Runs 2k and 2k + 1 move opposite ways, so that one of them crosses any kink that is near.
    """

    def starting_values(self, entries: list[Entry]) -> None:
        pair, back = divmod(self.recorder.config.perturb_start or 0, 2)
        for entry in entries:
            values = local(entry.tensor).data
            if entry.kind == "parameter" and values.is_floating_point() and not self.recorder.updates:
                generator = torch.Generator().manual_seed(entry.number * 16 + pair)
                signs = torch.randint(2, values.shape, generator=generator, dtype=torch.int8, device="cpu") * 2 - 1
                share = _WIDENED_SHARE if self.recorder.widening else max(_SHARE, torch.finfo(values.dtype).eps)
                values.addcmul_(values, signs.to(values), value=-share if back else share)
