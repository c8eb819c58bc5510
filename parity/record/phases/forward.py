"""A call of a model from outside any other."""

from __future__ import annotations

from typing import Any

import torch

from ...trace.format import MAX_LAYERS
from ..digest.summaries import probe
from ..observe.calls import Call
from ..observe.census import Model
from ..observe.operations import GUARD
from ..recorder import Recorder


class Forward:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._turn = self._predictions = self._layers = 0

    def calling(self, model: Model, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> Call | None:
        recorder = self.recorder
        if not model.weighted:
            if not hasattr(module, "reduction"):  # A loss function's train flag means nothing.
                recorder.loose.note(module)
            return None
        recorder.settle()
        if recorder.config.deterministic:  # Scripts often switch this on for speed.
            torch.backends.cudnn.benchmark = False
        recorder.operations.digesting = True
        if torch.is_grad_enabled():
            if not model.trained_on and not recorder.updates and not recorder.window.micros:
                # Again, since a script may try its model before it loads weights into it.
                recorder.note_initial(model.entries)
            model.trained_on = True
            self._look_for_edits()
        instead = recorder.companion.calling(module, args, kwargs)
        args, kwargs = instead or (args, kwargs)
        call = Call(model, module, args, kwargs, recorder.since)
        call.instead = instead
        call.batches = recorder.loaders.take({field.digest for field in call.inputs})
        self._turn += bool(call.batches)
        call.turn = self._turn
        if self._describes_layers(call):
            call.names = recorder.census.module_names
        return call

    def _describes_layers(self, call: Call) -> bool:
        recorder = self.recorder
        at = recorder.config.layers_at
        if recorder.only_predicts:
            return at == self._predictions + 1
        # A first start does not slow a whole evaluation for the sake of a teacher's layers.
        wanted = call.grad or recorder.config.rerun or recorder.config.for_replay
        return at == recorder.updates + 1 and bool(wanted) and self._layers < MAX_LAYERS

    def calling_aside(self, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> Call | None:
        if next(module.parameters(), None) is None:
            return None
        call = Call(Model(module, []), module, args, kwargs, self.recorder.since)
        call.aside = True
        return call

    def _look_for_edits(self) -> None:
        recorder = self.recorder
        if recorder.last_weights:
            entries, then = recorder.last_weights
            now, recorder.last_weights = probe([entry.tensor for entry in entries]), None
            recorder.window.edited = lambda: now() if now() != then() else None

    def called(self, call: Call, module: torch.nn.Module, output: Any) -> None:
        recorder = self.recorder
        last, outputs = call.last_output, call.finish(module, output)
        if call.aside:
            recorder.passes.aside.add(call)
            return
        if recorder.operations.due:
            GUARD.run(recorder.operations.called, outputs, call.evaluates)
        recorder.companion.called(call, outputs, last)
        recorder.passes.add(call)
        self._layers += len(call.layers.get("forward", ())) if call.grad else 0
        recorder.session.called(recorder.updates)
        if recorder.only_predicts:
            recorder.session.open(True, recorder.setup)
            self._predictions += 1
            recorder.due_to_stop = self._predictions == recorder.config.max_steps
