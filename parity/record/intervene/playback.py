"""Gives this run another's state from the tape. Each stage is recorded as this run made it, and only then replaced."""

from __future__ import annotations

import gc
import json
from typing import Any

import torch

from ...trace.format import Record, hexed
from .. import context
from ..companion import Companion
from ..digest.digests import is_transformed
from ..observe import randomness
from ..observe.calls import Call
from ..observe.entries import Entry
from ..observe.loaders import Pass
from ..recorder import Recorder
from .luck import could_be_redrawn, describe, independent, is_constant, same_distribution
from .substitution import random_fields, substitute
from .tape import Tape


def _by_luck(entry: Entry, theirs: torch.Tensor) -> bool:
    mine = entry.tensor.detach().cpu()
    if torch.equal(theirs.to(mine.dtype), mine):
        return True
    drawn = independent(theirs, mine) if entry.kind == "parameter" else could_be_redrawn(theirs, mine)
    return drawn and same_distribution(theirs, mine)


def _copies(entries: list[Entry]) -> dict[Entry, list[torch.Tensor]]:
    """The script's other tensors that hold these values, as a moving average or a target network does at first."""
    by_shape: dict[Any, list[Entry]] = {}
    for entry in entries:
        by_shape.setdefault((entry.tensor.shape, entry.tensor.dtype), []).append(entry)
    found: dict[Entry, list[torch.Tensor]] = {}
    for item in gc.get_objects() if entries else ():
        if type(item) not in (torch.Tensor, torch.nn.Parameter) or item.is_meta or item.layout != torch.strided:
            continue
        for entry in () if item.is_nested or is_transformed(item) else by_shape.get((item.shape, item.dtype), ()):
            if item is not entry.tensor and item.grad_fn is None and torch.equal(item.cpu(), entry.tensor.cpu()):
                found.setdefault(entry, []).append(item)
    return found


class Playback(Companion):
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.tape = recorder, Tape(recorder.settings["tape"])
        with open(recorder.settings["script"]) as file:
            self.scripts = json.load(file)
        self.unlike: dict[int, list[Any]] = {}
        self.random: dict[int, list[str]] = {}
        self.calls_this_turn = 0
        self.evaluation: Record | None = None
        """The random states for the batch that is about to be used, if the other run evaluated it."""
        self.after_step: Record | None = None
        self._loaded: tuple[Any, Record] = (None, {})

    @property
    def script(self) -> Record:
        """Which of the tape's tensors and batches stand for which of this rank's."""
        script: Record = self.scripts[str(context.rank())]
        return script

    @property
    def update(self) -> Record:
        key = (context.rank(), self.recorder.updates + 1)
        if self._loaded[0] != key:
            self._loaded = key, self.tape.get(f"update{key[1]}") or {"micro": []}
        return self._loaded[1]

    @property
    def micro(self) -> Record:
        return next(iter(self.update["micro"][len(self.recorder.window.micros) :]), {})

    def _theirs(self, entries: list[Entry], name: str | None) -> list[tuple[Entry, torch.Tensor]]:
        tensors, numbers = self.tape.get(name) or {}, self.script["tensors"]
        pairs = [(entry, tensors.get(numbers.get(str(entry.number)))) for entry in entries]
        usable = [(entry, t) for entry, t in pairs if t is not None and not torch.nn.parameter.is_lazy(entry.tensor)]
        return [(entry, tensor) for entry, tensor in usable if tensor.shape == entry.tensor.shape]

    def starting_values(self, entries: list[Entry]) -> None:
        stored, numbers, own = self.tape.get("initial") or {}, self.script["tensors"], set(self.script["keeps"])
        files: dict[str | None, list[Entry]] = {}
        for entry in entries:
            if entry.number not in own:
                files.setdefault(stored.get(numbers.get(str(entry.number))), []).append(entry)
        for name, group in files.items():
            pairs = self._theirs(group, name)
            redrawn = []
            for entry, theirs in pairs:
                if not _by_luck(entry, theirs):
                    self.unlike[entry.number] = [entry.number, describe(theirs), describe(entry.tensor)]
                if not torch.equal(theirs.to(entry.tensor), entry.tensor) and not is_constant(entry.tensor):
                    redrawn.append(entry)
            copies = _copies(redrawn)
            for entry, theirs in pairs:
                for tensor in (entry.tensor, *copies.get(entry, ())):
                    tensor.data.copy_(theirs)

    def fetched(self, source: Pass, iterator: Any, value: Any, indices: list[int] | None) -> tuple[Any, Any, Record]:
        key = self.script["batches"].get(source.key)
        taped = self.tape.get(f"batch{key}") if key else None
        if taped is None:
            return value, indices, {"off_tape": True} if key else {}
        if source.number not in self.random:
            self.random[source.number] = random_fields(iterator, indices)
        value, noticed = substitute(iterator, value, taped, self.random[source.number], not source.position)
        return value, taped["indices"] if "replayed" in noticed else indices, noticed

    def between_batches(self) -> None:
        self.calls_this_turn = 0
        waiting = [
            batch for source in list(self.recorder.loaders.recent)[-1:] if source.advanced for batch in source.waiting
        ]
        key = self.script["batches"].get(waiting[0].key) if waiting else None
        self.evaluation = self.tape.get(f"random{key}") if key else None
        # For noise that is drawn before the forward pass, and for an evaluation that uses no loader.
        states, self.after_step = self.after_step or (self.evaluation or self.micro).get("since"), None
        if states:
            randomness.restore(states)

    def calling(self, grad: bool) -> None:
        if self.evaluation:
            randomness.restore(self.evaluation["before"])
            self.evaluation = None
        elif grad and not self.calls_this_turn and "before" in self.micro:
            randomness.restore(self.micro["before"])

    def called(self, call: Call, outputs: list[torch.Tensor]) -> None:
        if not call.grad:
            return
        taped = self.micro.get("calls", {}).get(self.calls_this_turn)
        self.calls_this_turn += 1
        if not taped or [t.shape for t in taped["outputs"]] != [t.shape for t in outputs]:
            return
        # An evaluation that forgot no_grad looks much like a training pass, and must keep its own outputs.
        same_mode = call.training == taped["training"] or self.recorder.updates + 1 in self.script["other_mode"]
        if same_mode and set(taped["inputs"]) == {hexed(field.digest) for field in call.inputs}:
            for mine, theirs in zip(outputs, taped["outputs"]):
                if mine.grad_fn is not None and mine.is_contiguous():
                    mine.data.copy_(theirs)
            call.kept = True

    def _set_gradients(self, entries: list[Entry], name: str | None) -> None:
        for entry, theirs in self._theirs(entries, name):
            if entry.tensor.grad is None:
                entry.tensor.grad = theirs.to(entry.tensor)
            elif not entry.tensor.grad.is_sparse:
                entry.tensor.grad.data.copy_(theirs)

    def backward_done(self, calls: list[Call], entries: list[Entry]) -> Record:
        lengths = self.script["window_lengths"][self.recorder.updates :]
        last = bool(lengths) and len(self.recorder.window.micros) + 1 == lengths[0] and self.script["raw_gradients"]
        if last:
            self._set_gradients(entries, self.update.get("raw"))
        return {"outputs_restored": bool(calls) and all(call.kept for call in calls if call.grad), "raw_restored": last}

    def stepping(self, entries: list[Entry]) -> None:
        # LBFGS comes here after each call of its closure, and the tape has only the last one's gradients.
        if [len(self.recorder.window.micros)] == self.script["window_lengths"][self.recorder.updates :][:1]:
            self._set_gradients(entries, self.update.get("applied"))

    def stepped(self, entries: list[Entry]) -> Record:
        for entry, theirs in self._theirs(self.recorder.census.entries, self.update.get("weights")):
            entry.tensor.data.copy_(theirs)
        self.after_step = self.update.get("after")
        unlike, self.unlike = list(self.unlike.values()), {}
        return {"unlike": unlike}
