"""Backward passes, in each way that torch offers them, and the clipping that follows."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from threading import get_ident
from typing import Any

import torch
from torch._functorch import eager_transforms

from ..digest.fields import leaves
from ..guard import Arguments, Guard, Hook
from ..observe.operations import GUARD
from ..phases.backward import Backward
from ..recorder import Recorder
from .forward import in_backward

_SCALER_SETTINGS = ("init_scale", "growth_factor", "backoff_factor", "growth_interval")


def attach(guard: Guard, recorder: Recorder) -> None:
    threads, phase = recorder.threads, Backward(recorder)

    def nested() -> bool:
        return in_backward() or get_ident() in threads.differentiating

    def differentiating(instead: Arguments | None = None) -> Hook:
        threads.differentiating.add(get_ident())
        try:
            return (yield instead)
        finally:
            threads.differentiating.discard(get_ident())

    def backward(tensors: Any = None, *args: Any, **kwargs: Any) -> Hook:
        if not nested():
            begun = phase.backward_begins(tensors)
            yield from differentiating()
            if recorder.operations.due:
                GUARD.run(recorder.operations.backward_done, tensors)
            phase.backward_done(*begun)

    def grad(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Hook:
        """A loss's gradient for the weights is a backward pass. One for a penalty or for the inputs is not."""
        if nested() or args or kwargs.get("create_graph"):
            return
        inputs = tuple(inputs) if isinstance(inputs, Iterator) else inputs
        instead, named = Arguments((outputs, inputs), kwargs), dict(leaves(inputs))
        parameters = isinstance(inputs, (list, tuple)) and all(isinstance(item, torch.nn.Parameter) for item in inputs)
        if not parameters and not (recorder.may_step_by_hand() and phase.outside_modules()):
            yield instead
            return
        begun = phase.backward_begins(outputs, named)
        found = yield from differentiating(instead)
        phase.backward_done(*begun, list(found.values() if isinstance(found, dict) else found))

    def transformed(function: Any, places: Any, has_aux: bool, args: Any, kwargs: Any) -> Hook:
        """torch.func's grad. It is for weights if they reach a module through functional_call, or there is none."""
        if nested() or get_ident() in threads.calls or recorder.like_format_1:
            return
        before = recorder.functional_calls
        found, value = yield from differentiating()
        if recorder.functional_calls > before or (recorder.may_step_by_hand() and phase.outside_modules()):
            weights = args[places] if isinstance(places, int) else [args[place] for place in places]
            begun = phase.backward_begins(value[0] if has_aux else value, dict(leaves(weights)))
            phase.backward_done(*begun, [gradient for _, gradient in leaves(found)])

    def clip(kind: str, *args: Any, **kwargs: Any) -> Hook:
        phase.clipping(kind, args[1] if len(args) > 1 else kwargs.get("max_norm", kwargs.get("clip_value")))
        norm = yield
        phase.clipped(args[2] if norm is None and len(args) > 2 else norm)

    def scale(scaler: Any, *args: Any, **kwargs: Any) -> Hook:
        yield
        phase.loss_scale = scaler.get_scale() if scaler.is_enabled() else None
        if phase.loss_scale and not recorder.updates:
            recorder.window.detail["scaler"] = {name: getattr(scaler, f"_{name}", None) for name in _SCALER_SETTINGS}

    guard.wrap(torch.autograd, "backward", backward)
    guard.wrap(torch.autograd, "grad", grad)
    guard.wrap(eager_transforms, "grad_and_value_impl", transformed)
    guard.wrap(getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler), "scale", scale)
    for name, kind in (("clip_grad_norm_", "norm"), ("clip_grad_value_", "value"), ("clip_grads_with_norm_", "norm")):
        guard.wrap(torch.nn.utils, name, functools.partial(clip, kind), torch.nn.utils.clip_grad)
