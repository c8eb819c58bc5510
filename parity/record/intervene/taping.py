"""Tapes a run's real weights, batches, gradients and random states, for another run to be given."""

from __future__ import annotations

import math
import os
from typing import Any

import torch

from ...trace.format import Record, hexed
from ..digest.fields import leaves, readable
from ..digest.shards import local
from ..intervention import Intervention
from ..observe.calls import Call
from ..observe.entries import Entry
from ..observe.loaders import LoaderPass
from ..observe.randomness import Streams
from ..recorder import Recorder
from .copies import Snapshots
from .inline import data_among
from .preparation import Preparation
from .tape import Held, TapeWriter, gradients_of, narrowed, values_of

_MARGIN = 1.25
"""An update may take more room than any before it, and other ranks may not have written their share of the last."""


def _copies(named: Any) -> dict[str, torch.Tensor]:
    return {name: tensor.cpu().clone() for name, tensor in readable(named)}


def _whole_bytes(entries: list[Entry]) -> int:
    usable = (entry for entry in entries if not torch.nn.parameter.is_lazy(entry.tensor))
    return sum(math.prod(entry.shape) * entry.tensor.element_size() for entry in usable)


class Taping(Intervention):
    """What both replay and equivalence need. It ends the run before the tape is full."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        assert recorder.config.tape
        self.tape = TapeWriter(recorder.config.tape.folder, recorder.config.tape.max_bytes)
        self._steps = recorder.config.tape.steps
        self.has_copies = False
        self.initial: dict[int, str] = {}
        self.update: Record = {"micro": []}
        self.inline: Record = {"calls": [], "targets": []}
        self._snapshots = Snapshots(recorder)
        self._weights = self._each_update = 0
        """In bytes, by whole shapes, so that all ranks know the same."""
        self._size = self._growth = 0
        self._full = False

    def _reckon(self) -> None:
        """With its steps, each update tapes at least the gradients, the trained weights and the buffers."""
        registry, live = self.recorder.registry, self.recorder.optimizers.live()
        trained = max((_whole_bytes(watched.entries()) for watched in live), default=0)
        if self._steps:
            self._weights = _whole_bytes(registry.entries)
            self._each_update = 2 * trained + _whole_bytes(registry.buffers)

    def _overflow(self) -> None:
        """No other run could follow this update."""
        if not self._full:
            least = self._weights + self._each_update
            needed = f", whose tape takes at least {least / 1e9:.2g} GB" if least else ""
            updates = self.recorder.updates
            which = f"update {updates + 1}, which the tape has no room for" if updates else f"its first update{needed}"
            self.recorder.blind.add(f"{which}: raise --replay-size")
        self._full = True

    def _put(self, name: str, value: Any) -> None:
        if not self.tape.put(name, value):
            self._overflow()

    def _put_tensors(self, held: Held) -> str | None:
        if not self.recorder.updates:
            self._reckon()
        fits = not self._full and self._weights + self._each_update <= self.tape.budget
        if not (name := fits and self.tape.put_tensors(held)):
            self._overflow()
        return name or None

    def _keep(self, stage: str, held: Held) -> None:
        """An optimizer may take one update's tensors in several steps. The latest file comes first."""
        if self._steps:
            self.update.setdefault(stage, []).insert(0, self._put_tensors(held))

    def put_data(self, name: str, value: Record) -> None:
        """It may be left off, since it may be only an evaluation's. A run that misses it says so."""
        self.tape.put(name, value, spare=int(_MARGIN * self._each_update))

    def starting_values(self, entries: list[Entry]) -> None:
        held = values_of(entries) if self._steps else narrowed(values_of(entries))
        if name := self._put_tensors(held):
            self.initial.update({entry.number: name for entry in held})
            self._put("initial", self.initial)
        if not (self._steps or self.recorder.updates):
            self._size = self.tape.size()

    def fetched(
        self, source: LoaderPass, iterator: Any, value: Any, indices: list[int] | None
    ) -> tuple[Any, Any, Record]:
        fields = _copies(leaves(value))
        prepared = Preparation.of(source, iterator, value, indices).for_the_tape(source.key, value, indices)
        self.put_data(f"batch{source.key}", {"fields": fields, **prepared})
        return value, indices, {}

    def calling(self, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if torch.is_grad_enabled():
            self.inline["calls"].append(_copies(data_among(args, kwargs).items()))

    def scoring(self, output: torch.Tensor, target: torch.Tensor, outside: bool) -> None:
        if outside:
            self.inline["targets"].append(_copies([("target", target)]))

    def backward_done(self, calls: list[Call], entries: list[Entry]) -> Record:
        first = next((call for call in calls if call.grad), None)
        self.update["micro"].append({"since": first.since.states, "before": first.streams.states} if first else {})
        self.put_data(f"inline{self.recorder.updates + 1}-{len(self.update['micro'])}", self.inline)
        self.inline = {"calls": [], "targets": []}
        return {}

    def stepping(self, entries: list[Entry]) -> None:
        self._keep("applied", gradients_of(entries))
        if (name := self._snapshots.stepping(entries)) and self._snapshots.is_due():
            self._put_snapshot(name)

    def _put_snapshot(self, name: str) -> None:
        if snapshot := self._snapshots.take():
            self._put(name, snapshot)
            self.has_copies = self.has_copies or bool(snapshot["copies"])

    def ended(self, finished: bool) -> None:
        if finished and self.recorder.updates:
            self._put_snapshot(self._snapshots.at_exit())

    def stepped(self, entries: list[Entry]) -> Record:
        self._keep("weights", values_of(entries))
        self.update["after"] = Streams().states
        self._put(f"update{self.recorder.updates + 1}", self.update)
        self.update = {"micro": []}
        return {}

    def stops(self) -> bool:
        """When the tape is nearly full, name the next update as the last. Every rank reads that in time."""
        self._reckon()
        before, self._size, updates = self._size or self._weights, self.tape.size(), self.recorder.updates
        self._growth = max(self._growth, self._each_update, self._size - before)
        notice = 1 if self.recorder.session.start["world"] > 1 else 0
        notices = [int(name[5:]) for name in os.listdir(self.tape.folder) if name.startswith("last-")]
        if not notices and self._size + _MARGIN * self._growth * (1 + notice) > self.tape.budget:
            notices = [updates + notice]
            os.close(os.open(os.path.join(self.tape.folder, f"last-{notices[0]}"), os.O_CREAT, 0o600))
        # What the shapes alone rule out needs no notice.
        coming = self._weights + (updates + 1) * self._each_update
        return coming > self.tape.budget or (bool(notices) and updates >= min(notices))


class ReplayTaping(Taping):
    """Also each stage between the batch and the step, which replay puts in place of the other run's."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.raw: Held = {}
        self.calls_this_turn = 0

    def between_batches(self) -> None:
        self.calls_this_turn = 0

    def called(self, call: Call, outputs: list[torch.Tensor], last: Any) -> None:
        if call.batches and not (call.grad and call.training):
            # Evaluation may draw random numbers too, as a VAE's does.
            self.put_data(f"random{call.batches[0].key}", {"since": call.since.states, "before": call.streams.states})
        if not call.grad:
            return
        inputs = [hexed(field.digest) for field in call.inputs]
        taped = {"outputs": list(_copies(enumerate(outputs)).values()), "inputs": inputs, "training": call.training}
        call.kept = self.calls_this_turn, taped
        self.calls_this_turn += 1

    def backward_done(self, calls: list[Call], entries: list[Entry]) -> Record:
        noticed = super().backward_done(calls, entries)
        self.update["micro"][-1]["calls"] = dict(call.kept for call in calls if call.kept)
        self.raw = {e: (local(g).detach().clone(), piece) for e, (g, piece) in gradients_of(entries).items()}
        return noticed

    def stepping(self, entries: list[Entry]) -> None:
        self._keep("raw", {entry: self.raw[entry] for entry in gradients_of(entries) if entry in self.raw})
        super().stepping(entries)

    def stepped(self, entries: list[Entry]) -> Record:
        self.raw = {}
        return super().stepped(entries)
