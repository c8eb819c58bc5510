"""A backward pass, and the clipping that follows."""

from __future__ import annotations

import contextlib
import functools
from threading import get_ident
from typing import Any

import torch

from ...trace.format import Record
from .. import context
from ..digest.digests import Unreadable
from ..digest.summaries import digests_later
from ..digest.transfers import Later, later
from ..observe.by_hand import leaves_of_graph
from ..observe.calls import describe_forward
from ..observe.entries import Entry
from ..observe.losses import describe_loss
from ..observe.randomness import Streams
from ..recorder import Recorder


class Backward:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.loss_scale: float | None = None
        self._functional_mark = 0

    def outside_modules(self) -> bool:
        """Whether tensors that are no parameters can be the weights here, and not a model's inputs."""
        recorder = self.recorder
        functional = recorder.functional_calls > self._functional_mark
        return get_ident() not in recorder.threads.calls and (
            functional or not any(c.grad for c in recorder.passes.pending)
        )

    def _weights_by_hand(self, loss: Any, named: dict[str, torch.Tensor] | None) -> list[Entry]:
        if named is None:
            found = leaves_of_graph(loss)
            parameters: list[torch.Tensor] = [tensor for tensor in found if isinstance(tensor, torch.nn.Parameter)]
            found = found if not parameters and self.outside_modules() else parameters
            named = {f"tensor {place}": tensor for place, tensor in enumerate(found)}
        return [self.recorder.census.slot(name, tensor) for name, tensor in named.items()]

    def backward_begins(
        self, loss: Any, named: dict[str, torch.Tensor] | None = None
    ) -> tuple[Record, Streams, list[Entry]]:
        """`named` has the weights, where the script has said which it wants gradients for."""
        recorder = self.recorder
        recorder.session.open(True, recorder.setup)
        recorder.threads.trainer = get_ident()
        known, live = len(recorder.census.entries), recorder.optimizers.live()
        by_hand = self._weights_by_hand(loss, named) if recorder.may_step_by_hand() else []
        recorder.census.note_initial(recorder.census.entries[known:])
        recorder.settle()
        if not recorder.window.micros:
            for watched in live:
                watched.entries(recorder.census)
            # Parameters cannot have changed since the forward pass, and lazy ones exist only now.
            first = [e for e in recorder.census.fresh if e.kind == "parameter"] if not recorder.updates else []
            recorder.census.note_initial(first or recorder.census.entries[known:])
            if recorder.copies.due:
                trained = [entry for watched in live for entry in watched.entries(recorder.census)]
                recorder.window.detail["copies"] = recorder.copies.describe(recorder.census, trained)
        recorder.events.note("backward")
        recorder.by_hand.begin(recorder.census, by_hand)
        kept = [stepper.number for stepper in (*live, recorder.by_hand) if stepper.holds_gradients()]
        for watched in live:
            watched.emptied = watched.emptied or watched.number not in kept
        scale, self.loss_scale, self._functional_mark = self.loss_scale, None, recorder.functional_calls
        return {"loss": describe_loss(loss, scale), "kept": kept}, Streams(), by_hand

    def backward_done(
        self, micro: Record, streams: Streams, by_hand: list[Entry], returned: list[Any] | None = None
    ) -> None:
        recorder = self.recorder
        window, live = recorder.window, recorder.optimizers.live()
        recorder.loads.confirm(recorder.census)
        if calls := recorder.passes.behind_backward():
            recorder.finish.sources = [batch.source for call in calls for batch in call.batches]
            micro = describe_forward(calls, recorder.loose, recorder.census.module_names, streams) | micro
        elif recorder.compiled and not recorder.updates:
            recorder.miss_compiled_step()
        if recorder.config.for_replay:
            entries = list({entry: None for watched in live for entry in watched.entries(recorder.census)})
            if not recorder.config.measures:
                census = recorder.census
                micro["raw"] = {w.number: census.stage(census.read(w.entries(census), True), False) for w in live}
            micro.update(recorder.companion.backward_done(calls, entries))
        recorder.by_hand.take_gradients(recorder.census, by_hand, returned)
        window.probes = {watched.number: watched.gradient_probe() for watched in live}
        window.add(micro)
        recorder.between_batches()
        if window.inside_backward:
            recorder.close(recorder.optimizers.together(window.inside_backward), window.gradients_so_far)

    def clipping(self, kind: str, limit: Any) -> None:
        recorder = self.recorder
        recorder.events.note("clip")
        if recorder.window.clip:
            return
        recorder.companion.clipping()
        before = {}
        for watched in recorder.optimizers.live():
            entries = [entry for entry in watched.entries(recorder.census) if entry.grad is not None]
            with contextlib.suppress(Unreadable):
                found = digests_later([entry.grad for entry in entries])  # type: ignore[misc]
                before[watched.number] = functools.partial(self._joint, entries, found)
        recorder.window.clip = {"kind": kind, "limit": float(limit), "where": context.where(), "before": before}

    def _joint(self, entries: list[Entry], found: Later[list[int]]) -> str:
        return self.recorder.census.joint_digest({entry.number: digest for entry, digest in zip(entries, found())})

    def clipped(self, norm: Any) -> None:
        if self.recorder.window.clip and type(norm) is torch.Tensor and "norm" not in self.recorder.window.clip:
            self.recorder.window.clip["norm"] = later(norm.detach().clone())
