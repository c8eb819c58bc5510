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
from .batches import random_fields
from .inline import data_among
from .tape import Held, Tape, gradients_of, values_of

_SHARE_FOR_TENSORS = 0.97


def _copies(named: Any) -> dict[str, torch.Tensor]:
    return {name: tensor.cpu().clone() for name, tensor in readable(named)}


class Taping(Intervention):
    """What both replay and equivalence need."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        assert recorder.config.tape
        self.tape = Tape(recorder.config.tape.folder)
        self.budget = recorder.config.tape.max_bytes
        self.initial: dict[int, str] = {}
        self.update: Record = {"micro": []}
        self.inline: Record = {"calls": [], "targets": []}
        self.size = self.batch_bytes = 0

    def _put_tensors(self, held: Held) -> str | None:
        return self.tape.put_tensors(held)

    def _keep(self, stage: str, held: Held) -> None:
        """An optimizer may take one update's tensors in several steps. The latest file comes first."""
        self.update.setdefault(stage, []).insert(0, self._put_tensors(held))

    def _put_data(self, name: str, value: Record) -> None:
        self.batch_bytes += sum(tensor.numel() * tensor.element_size() for _, tensor in leaves(value))
        if self.size + self.batch_bytes * self.recorder.session.start.get("world", 1) < self.budget:
            self.tape.put(name, value)

    def starting_values(self, entries: list[Entry]) -> None:
        held = values_of(entries)
        if name := self._put_tensors(held):
            self.initial.update({entry.number: name for entry in held})
            self.tape.put("initial", self.initial)

    def fetched(
        self, source: LoaderPass, iterator: Any, value: Any, indices: list[int] | None
    ) -> tuple[Any, Any, Record]:
        random = random_fields(source, iterator, indices)
        batch = {"fields": _copies(leaves(value)), "indices": indices, "random": random}
        self._put_data(f"batch{source.key}", batch)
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
        self._put_data(f"inline{self.recorder.updates + 1}-{len(self.update['micro'])}", self.inline)
        self.inline = {"calls": [], "targets": []}
        return {}

    def stepping(self, entries: list[Entry]) -> None:
        self._keep("applied", gradients_of(entries))

    def stepped(self, entries: list[Entry]) -> Record:
        self._keep("weights", values_of(entries))
        self.update["after"] = Streams().states
        self.tape.put(f"update{self.recorder.updates + 1}", self.update)
        self.update = {"micro": []}
        return {}

    def stops(self) -> bool:
        """When the tape is nearly full, name the next update as the last. Every rank reads that in time."""
        before, self.size, self.batch_bytes = self.size, self.tape.size(), 0
        updates = self.recorder.updates
        notice = 1 if self.recorder.session.start["world"] > 1 else 0
        notices = [int(name[5:]) for name in os.listdir(self.tape.folder) if name.startswith("last-")]
        if not notices and self.size + self._growth(before) * (1 + notice) > self.budget:
            notices = [updates + notice]
            os.close(os.open(os.path.join(self.tape.folder, f"last-{notices[0]}"), os.O_CREAT, 0o600))
        return bool(notices) and updates >= min(notices)

    def _growth(self, before: int) -> int:
        return int(self.size - before)


class ReplayTaping(Taping):
    """Also each stage between the batch and the step, which replay puts in place of the other run's."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.raw: Held = {}
        self.calls_this_turn = 0

    def between_batches(self) -> None:
        self.calls_this_turn = 0

    def called(self, call: Call, outputs: list[torch.Tensor], last: Any) -> None:
        if call.batches and not (call.grad and call.training) and self.size + self.batch_bytes < self.budget:
            # Evaluation may draw random numbers too, as a VAE's does.
            self.tape.put(f"random{call.batches[0].key}", {"since": call.since.states, "before": call.streams.states})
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


def _whole_bytes(entries: list[Entry]) -> int:
    usable = (entry for entry in entries if not torch.nn.parameter.is_lazy(entry.tensor))
    return sum(math.prod(entry.shape) * entry.tensor.element_size() for entry in usable)


class BoundedTaping(Taping):
    """Keeps within the limit from the first update on. It goes by whole shapes, so that all ranks stop together."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._weights = self._each_update = 0
        self._full = False

    def _reckon(self) -> None:
        """Each update tapes the gradients, the trained weights and the buffers."""
        registry, live = self.recorder.registry, self.recorder.optimizers.live()
        trained = max((_whole_bytes(watched.entries()) for watched in live), default=0)
        self._weights, self._each_update = _whole_bytes(registry.entries), 2 * trained + _whole_bytes(registry.buffers)

    def _put_tensors(self, held: Held) -> str | None:
        if not self.recorder.updates:
            self._reckon()
            if (needed := self._weights + self._each_update) > self.budget and not self._full:
                self._full = True
                self.recorder.blind.add(
                    f"its first update, whose tape takes {needed / 1e9:.2g} GB: raise --replay-size"
                )
        return None if self._full else super()._put_tensors(held)

    def _growth(self, before: int) -> int:
        """At least what shapes tell, since other ranks may not have written their share yet."""
        return max(self._each_update, self.size - before - (0 if before else self._weights))

    def stops(self) -> bool:
        self._reckon()
        coming = self._weights + (self.recorder.updates + 1) * self._each_update
        return super().stops() or self._full or coming > _SHARE_FOR_TENSORS * self.budget
