"""The replay tape: a run's real weights, batches, gradients and random states, for another run to be given."""

from __future__ import annotations

import os
from typing import Any

import torch

from ...trace.format import Record, hexed
from .. import context
from ..companion import Companion
from ..digest.digests import combine, digests, plain
from ..digest.fields import leaves, readable
from ..observe.calls import Call
from ..observe.entries import Entry
from ..observe.loaders import Pass
from ..observe.randomness import Streams
from ..recorder import Recorder
from .substitution import random_fields

Tensors = dict[int, torch.Tensor]


class Tape:
    """A folder of `torch.save` files that only their owner can read, and that are loaded with `weights_only`."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def _path(self, name: str) -> str:
        return os.path.join(self.folder, name if name.startswith("tensors-") else f"rank{context.rank()}-{name}")

    def put(self, name: str, value: Any) -> None:
        scratch = f"{self._path(name)}.{os.getpid()}"
        with open(os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            torch.save(value, file)
        os.replace(scratch, self._path(name))

    def get(self, name: str | None) -> Any:
        if name is None or not os.path.exists(self._path(name)):
            return None
        return torch.load(self._path(name), map_location="cpu", weights_only=True)

    def put_tensors(self, tensors: Tensors) -> str:
        """Named by content, so what the ranks have in common is stored once."""
        name = f"tensors-{hexed(combine(*tensors, *digests(list(tensors.values()))))}"
        if not os.path.exists(self._path(name)):
            self.put(name, {number: plain(tensor).cpu() for number, tensor in tensors.items()})
        return name

    def size(self) -> int:
        total = 0
        for entry in os.scandir(self.folder):
            try:
                total += entry.stat().st_size
            except FileNotFoundError:  # Another rank has just renamed it.
                continue
        return total


def _gradients(entries: list[Entry]) -> Tensors:
    return {entry.number: entry.tensor.grad for entry in entries if entry.tensor.grad is not None}


class Taping(Companion):
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.tape, self.budget = (
            recorder,
            Tape(recorder.settings["tape"]),
            recorder.settings["tape_bytes"],
        )
        self.initial: dict[int, str] = {}
        self.update: Record = {"micro": []}
        self.raw: Tensors = {}
        self.random: dict[int, list[str]] = {}
        self.calls_this_turn = self.size = self.batch_bytes = 0

    def starting_values(self, entries: list[Entry]) -> None:
        tensors = {e.number: e.tensor for e in entries if not torch.nn.parameter.is_lazy(e.tensor)}
        self.initial.update(dict.fromkeys(tensors, self.tape.put_tensors(tensors)))
        self.tape.put("initial", self.initial)

    def fetched(self, source: Pass, iterator: Any, value: Any, indices: list[int] | None) -> tuple[Any, Any, Record]:
        if source.number not in self.random:
            self.random[source.number] = random_fields(iterator, indices)
        fields = {name: tensor.cpu().clone() for name, tensor in readable(leaves(value))}
        self.batch_bytes += sum(tensor.numel() * tensor.element_size() for tensor in fields.values())
        if self.size + self.batch_bytes * self.recorder.session.start.get("world", 1) < self.budget:
            self.tape.put(
                f"batch{source.key}", {"fields": fields, "indices": indices, "random": self.random[source.number]}
            )
        return value, indices, {}

    def between_batches(self) -> None:
        self.calls_this_turn = 0

    def called(self, call: Call, outputs: list[torch.Tensor]) -> None:
        if call.batches and not (call.grad and call.training) and self.size + self.batch_bytes < self.budget:
            # Evaluation may draw random numbers too, as a VAE's does.
            self.tape.put(f"random{call.batches[0].key}", {"since": call.since.states, "before": call.streams.states})
        if not call.grad:
            return
        tensors = {name: tensor.cpu().clone() for name, tensor in readable(enumerate(outputs))}  # type: ignore[arg-type]
        inputs = [hexed(field.digest) for field in call.inputs]
        call.kept = (
            self.calls_this_turn,
            {"outputs": list(tensors.values()), "inputs": inputs, "training": call.training},
        )
        self.calls_this_turn += 1

    def backward_done(self, calls: list[Call], entries: list[Entry]) -> Record:
        first = next((call for call in calls if call.grad), None)
        states = {"since": first.since.states, "before": first.streams.states} if first else {}
        self.update["micro"].append({"calls": dict(call.kept for call in calls if call.kept), **states})
        self.raw = {number: gradient.detach().clone() for number, gradient in _gradients(entries).items()}
        return {}

    def stepping(self, entries: list[Entry]) -> None:
        applied = _gradients(entries)
        self.update["raw"] = self.tape.put_tensors(
            {number: self.raw[number] for number in applied if number in self.raw}
        )
        self.update["applied"] = self.tape.put_tensors(applied)

    def stepped(self, entries: list[Entry]) -> Record:
        self.update["weights"] = self.tape.put_tensors({entry.number: entry.tensor for entry in entries})
        self.update["after"] = Streams().states
        self.tape.put(f"update{self.recorder.updates + 1}", self.update)
        self.update, self.raw = {"micro": []}, {}
        return {}

    def stops(self) -> bool:
        """When the tape is nearly full, name the next update as the last. Every rank reads that in time."""
        before, self.size, self.batch_bytes = self.size, self.tape.size(), 0
        updates = self.recorder.updates
        notice = 1 if self.recorder.session.start["world"] > 1 else 0
        notices = [int(name[5:]) for name in os.listdir(self.tape.folder) if name.startswith("last-")]
        if not notices and self.size + (self.size - before) * (1 + notice) > self.budget:
            notices = [updates + notice]
            os.close(os.open(os.path.join(self.tape.folder, f"last-{notices[0]}"), os.O_CREAT, 0o600))
        return bool(notices) and updates >= min(notices)
