"""Calls of modules, and in a rerun that is to find the one that differs, every torch operation."""

from __future__ import annotations

import functools
from threading import get_ident
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...trace.format import MAX_LAYERS, hexed
from ..digest.summaries import probe
from ..digest.tensors import Later
from ..guard import Arguments, Hook
from ..observe.calls import Call
from ..observe.dropout import looking_for_dropout
from ..observe.entries import Model, gathers, has_no_data, is_redirected, is_wrapper
from ..observe.loaders import FetchedBatch
from ..observe.operations import OPERATIONS_GUARD
from ..recorder import Recorder
from ..torch_guard import TorchGuard, compiling, in_backward

_TENSOR_ATTRIBUTES = ("data", "T", "mT", "real", "imag")


def _changed(probes: list[tuple[Later[str | None], Later[str | None]]]) -> str | None:
    """One digest of those that are not as they were."""
    changed = [int(digest, 16) for now, then in probes if (digest := now()) and digest != then()]
    return hexed(sum(changed)) if changed else None


class ForwardHooks:
    def __init__(self, guard: TorchGuard, recorder: Recorder) -> None:
        self.recorder = recorder
        self._turn = self._predictions = self._layers = 0
        self._wrap_calls(guard)
        guard.wrap(torch.nn.utils.stateless, "_functional_call", self.functional_call)

    def _wrap_calls(self, guard: TorchGuard) -> None:
        """Not forward hooks: some of torch's fast paths switch off when a module has one, and the numbers change."""
        original, threads = torch.nn.Module.__call__, self.recorder.threads

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if compiling():
                return original(*args, **kwargs)
            call = threads.calls.get(get_ident())
            if not call or call.with_parts or call.names is not None or threads.loading or in_backward():
                return guard.call(self.module_call, original, args, kwargs)
            output = original(*args, **kwargs)
            guard.run_unlocked(call.ran, args[0], output)
            return output

        torch.nn.Module.__call__ = wrapper  # type: ignore[method-assign]

    def module_call(self, module: Any, /, *args: Any, **kwargs: Any) -> Hook:
        thread, threads = get_ident(), self.recorder.threads
        # Checkpointing runs forward passes inside backward, and in a loader a module is a transform.
        if in_backward() or thread in threads.loading:
            return
        if call := threads.calls.get(thread):
            given = call.enter(args, kwargs)
            try:
                output = yield
            finally:
                call.depth -= 1
            call.leave(module, given, output)
        elif call := self._begin(module, args, kwargs):
            threads.calls[thread], instead, call.instead = call, call.instead, None
            try:
                with looking_for_dropout(call):
                    output = yield instead and Arguments((module, *instead[0]), instead[1])
            finally:
                del threads.calls[thread]
            self._called(call, module, output)

    def functional_call(self, module: Any, /, *args: Any, **kwargs: Any) -> Hook:
        """Meets the module while it still has its own tensors."""
        recorder = self.recorder
        if get_ident() not in recorder.threads.calls and not in_backward():
            recorder.functional_calls += 1
            if not recorder.registry.known(module):
                recorder.meet(module, hollow=True)
        yield

    def _begin(self, module: Any, args: Any, kwargs: dict[str, Any]) -> Call | None:
        """For a call from outside any other module. None if it is no call of a model."""
        recorder = self.recorder
        if gathers(module) and not recorder.registry.known(module.module):
            recorder.meet(module.module)
        if isinstance(module, torch.nn.parallel.DistributedDataParallel) and torch.is_grad_enabled():
            recorder.events.saw("DDP" if module.require_backward_grad_sync else "no_sync")
        # DataParallel's replicas run on threads of their own, as parts of the call that made them.
        if is_wrapper(module) or torch.jit.is_tracing() or getattr(module, "_is_replica", False):
            return None
        if not recorder.threads.trains(module):
            if next(module.parameters(), None) is None:
                return None
            return Call(Model(module, []), module, args, kwargs, recorder.since, aside=True)
        if has_no_data((args, kwargs)):
            return None
        model = recorder.registry.known(module) or recorder.meet(module)
        if is_redirected(module):
            return None
        if model.weighted:
            return self._calling(model, module, args, kwargs)
        if not hasattr(module, "reduction"):  # A loss function's train flag means nothing.
            recorder.outside_models.note(module)
        return None

    def _calling(self, model: Model, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> Call:
        recorder = self.recorder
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
        instead = recorder.intervention.calling(module, args, kwargs)
        args, kwargs = instead or (args, kwargs)
        call = Call(model, module, args, kwargs, recorder.since)
        call.instead = instead
        recorder.backlog.add(functools.partial(self._credit, call, recorder.loaders.taking(call.inputs)))
        if self._describes_layers(call):
            call.names = recorder.registry.module_names
        return call

    def _credit(self, call: Call, batches: Later[list[FetchedBatch]]) -> None:
        call.batches = batches()
        self._turn += bool(call.batches)
        call.turn = self._turn

    def _describes_layers(self, call: Call) -> bool:
        config = self.recorder.config
        if config.inference:
            return config.layers_at == self._predictions + 1
        # A first start does not slow a whole evaluation for the sake of a teacher's layers.
        wanted = call.grad or config.rerun or config.for_replay
        return config.layers_at == self.recorder.updates + 1 and wanted and self._layers < MAX_LAYERS

    def _look_for_edits(self) -> None:
        recorder = self.recorder
        if recorder.last_weights:
            both = [(probe([entry.tensor for entry in entries]), then) for entries, then in recorder.last_weights]
            recorder.window.edited = functools.partial(_changed, both)
            recorder.last_weights = []

    def _called(self, call: Call, module: torch.nn.Module, output: Any) -> None:
        recorder = self.recorder
        last, outputs = call.last_output, call.finish(module, output)
        if call.aside:
            recorder.backlog.add(lambda: recorder.passes.aside.add(call))
            return
        if recorder.operations.due:
            OPERATIONS_GUARD.run(recorder.operations.called, outputs, call.evaluates)
        recorder.intervention.called(call, outputs, last)
        recorder.backlog.add(lambda: recorder.passes.add(call))
        self._layers += len(call.layers.get("forward", ())) if call.grad else 0
        recorder.session.called(recorder.updates)
        if recorder.config.inference:
            recorder.session.open()
            self._predictions += 1
            recorder.due_to_stop = self._predictions == recorder.max_steps


class EveryOperation(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def until_exit(self) -> None:
        self.__enter__()
        OPERATIONS_GUARD.wrap(torch.autograd, "_engine_run_backward", self._in_backward)

    def _in_backward(self, /, *args: Any, **kwargs: Any) -> Hook:
        """A mode is off inside the call that it handles, and backward runs hooks and recomputation."""
        with self:
            yield

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if compiling():
            return function(*args, **(kwargs or {}))
        recorder, name = self.recorder, getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):  # Using a property, such as `x.data`, comes as a call of its descriptor.
            attribute = getattr(function.__self__, "__name__", "")
            name = "" if attribute not in _TENSOR_ATTRIBUTES else attribute if name == "__get__" else name
        elif getattr(function, "__module__", None) == "torch.distributed.distributed_c10d":
            name = f"dist.{name}"
        if recorder.ended or not name or not recorder.operations.wants(name):
            return function(*args, **(kwargs or {}))
        return OPERATIONS_GUARD.call(
            functools.partial(recorder.operations.operation, name), function, args, kwargs or {}
        )
