"""For two implementations of a model: each call's outputs, and the values of the calls or the update in question."""

from __future__ import annotations

import atexit
import functools
import json
import os
from threading import get_ident
from typing import Any

import torch

from .. import context
from ..config import ValuesConfig
from ..digest.fields import leaves
from ..guard import Hook
from ..observe.entries import has_no_data, has_packed_weights, is_redirected, is_wrapper
from ..recorder import Recorder
from ..torch_guard import TorchGuard, compiling, in_backward
from ..values.at_use import Retyped, WideningInSetUp
from ..values.watcher import TRACING, Watcher, eager


class ValueHooks:
    def __init__(self, recorder: Recorder, config: ValuesConfig) -> None:
        self.recorder, self.config = recorder, config
        self.guard, retyped = TorchGuard(self._failed), Retyped()
        self.watcher, self.set_up = Watcher(config, retyped), WideningInSetUp(retyped)
        self._calling: set[int] = set()
        self._saved = 0
        original = torch.nn.Module.__call__

        @functools.wraps(original)
        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if compiling() or not self.guard.run(self._is_a_model, module, args, kwargs):
                return original(module, *args, **kwargs)
            return self._call(original, module, args, kwargs)

        torch.nn.Module.__call__ = call  # type: ignore[method-assign]
        atexit.register(self._save_values)

    def enter_modes(self) -> None:
        """Last, so that operators are seen as the script calls them."""
        config = self.config
        if config.widen:
            # transformers would load on other threads, where no mode is on, and round its weights there.
            os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
            self.set_up.__enter__()
        if config.calls and not config.update:
            self.watcher.writers.__enter__()
        if config.update:
            self.watcher.tracer.gradients = True
            self.watcher.tracer.__enter__()
            self.guard.wrap(torch.autograd, "backward", self.backward)

    def _failed(self, error: Exception) -> None:
        self.watcher.tracer.on = False
        self._write("failure", {"error": repr(error)[:200]})

    def _write(self, kind: str, record: Any) -> None:
        with open(os.path.join(self.config.folder, f"{kind}-{context.rank()}.jsonl"), "a") as file:
            file.write(json.dumps(record) + "\n")

    def _save_values(self) -> None:
        values = self.watcher.values
        if len(values) > self._saved:
            self._write("values", values[self._saved :])
            self._saved = len(values)

    def _is_a_model(self, module: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        recorder = self.recorder
        if get_ident() in self._calling or get_ident() in recorder.threads.loading or in_backward() or recorder.ended:
            return False
        if is_wrapper(module) or is_redirected(module) or torch.jit.is_tracing() or has_no_data((args, kwargs)):
            return False
        if self.config.update:
            return recorder.updates + 1 == self.config.update and torch.is_grad_enabled() and _has_weights(module)
        return _has_weights(module)

    def _call(self, original: Any, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        watcher, training = self.watcher, bool(self.config.update)
        if not (begun := self.guard.run(watcher.begin, module, args, kwargs)):
            return original(module, *args, **kwargs)
        batch, record = begun
        follows, record["update"] = bool(record["followed"]), self.recorder.updates + 1
        # In training the tracer stays on after the call, as far as the backward pass.
        watcher.tracer.on = training and follows
        self._calling.add(get_ident())
        self.set_up.paused, watcher.writers.watching = True, watcher.writers.watching and not follows
        try:
            with eager() if training else watcher.calling(follows):
                result = original(module, *args, **kwargs)
        finally:
            self._calling.discard(get_ident())
            self.set_up.paused = bool(self._calling)
            watcher.writers.watching = watcher.calls <= max(self.config.calls, default=-1)
        watcher.epsilon = max(watcher.epsilon, (self.recorder.widening or self.set_up).coarsest)
        self.guard.run(lambda: self._write("calls", watcher.end(batch, record, result)))
        if not training:
            self.guard.run(self._save_values)
        return result

    def backward(self, /, tensors: Any = None, *args: Any, **kwargs: Any) -> Hook:
        tracer = self.watcher.tracer
        if self.recorder.updates + 1 == self.config.update and tracer.values and not in_backward():
            TRACING.run(tracer.mark, "loss", tensors)
            tracer.on = False
        yield


def _has_weights(module: torch.nn.Module) -> bool:
    """A port may hold them as plain tensors. A loss or a transform has no module inside it, and no matrix."""
    held = (each for part in module.modules() for each in (*vars(part).values(), *part._buffers.values()))
    if next(module.parameters(), None) is not None or has_packed_weights(module):
        return True
    return any(tensor.dim() > 1 and tensor.is_floating_point() for each in held for _, tensor in leaves(each, "", 1))
