"""The hooks that only a run with a tape needs: loss functions, and steps that are compiled as functions."""

from __future__ import annotations

import functools
from threading import get_ident
from typing import Any

import torch

from ..guard import Arguments, Guard, Hook
from ..intervene.dropout import switch_off_dropout
from ..intervene.measuring import BeforeResumePoint, MeasuredResharding, MeasuredTaping, Measuring
from ..intervene.playback import Replaying
from ..intervene.taping import ReplayTaping
from ..recorder import Recorder
from ..torch_guard import TorchGuard, compiling, in_backward

_LOSSES = (
    *("cross_entropy", "nll_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div"),
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss"),
)


def _watch_losses(guard: Guard, recorder: Recorder) -> None:
    inside: set[int] = set()

    def once(*args: Any, **kwargs: Any) -> Hook:
        """A torch function mode calls the function a second time, from within."""
        if get_ident() not in inside:
            inside.add(get_ident())
            try:
                yield scoring(*args, **kwargs)
            finally:
                inside.discard(get_ident())

    def scoring(*args: Any, **kwargs: Any) -> Arguments | None:
        given = kwargs | dict(zip(("input", "target"), args))
        output, target = given.get("input"), given.get("target")
        if not (torch.is_tensor(output) and type(target) is torch.Tensor) or in_backward():
            return None
        if output.requires_grad and torch.is_grad_enabled() and not target.requires_grad:
            other = recorder.intervention.scoring(output, target, get_ident() not in recorder.threads.calls)
            if other is not None:
                rest = {name: value for name, value in kwargs.items() if name not in ("input", "target")}
                return Arguments((output, other, *args[2:]), rest)
        return None

    for name in _LOSSES:
        original = getattr(torch.nn.functional, name)
        guard.wrap(torch.nn.functional, name, once)
        # torch.jit.script would otherwise try to compile our wrapper, and fail.
        getattr(torch.nn.functional, name).__prepare_scriptable__ = functools.partial(lambda own: own, original)


def _compile_only_models(guard: Guard, recorder: Recorder, measuring: Measuring) -> None:
    """A compiled step shows nothing. So it runs as it is written, and the models that it calls are compiled."""
    compile_, threads = torch.compile, recorder.threads
    options: list[dict[str, Any]] = []
    compiled_models: dict[int, Any] = {}
    events = 0

    def module_call(module: Any, /, *args: Any, **kwargs: Any) -> Hook:
        nonlocal events
        if not options or get_ident() in threads.calls or next(module.parameters(), None) is None:
            return
        events += 1
        if getattr(module, "_compiled_call_impl", True) is None and not hasattr(module, "_orig_mod"):
            if id(module) not in compiled_models:
                compiled_models[id(module)] = compile_(module._call_impl, **{**options[-1], "fullgraph": False})
            # As module.compile() does, but only for this call.
            module._compiled_call_impl = compiled_models[id(module)]
            try:
                yield
            finally:
                module._compiled_call_impl = None

    def progress() -> tuple[int, int, int]:
        return events, recorder.updates, len(recorder.window.micros)

    @functools.wraps(compile_)
    def compile_outside_steps(model: Any = None, **kwargs: Any) -> Any:
        if model is None:
            return functools.partial(compile_outside_steps, **kwargs)
        whole = compile_(model, **kwargs)
        if isinstance(model, torch.nn.Module) or not callable(model):
            return whole
        is_step: bool | None = None

        @functools.wraps(model)
        def function(*args: Any, **named: Any) -> Any:
            nonlocal is_step
            if compiling() or is_step is False or get_ident() in threads.calls or in_backward():
                return whole(*args, **named)
            before = progress()
            options.append(kwargs)
            try:
                return model(*args, **named)
            finally:
                options.pop()
                is_step = is_step or progress() != before
                if is_step:
                    measuring.uncompiled = getattr(model, "__name__", "?")

        return function

    torch.compile = compile_outside_steps
    guard.wrap(torch.nn.Module, "__call__", module_call)


def _pass_over_shape_inference(guard: TorchGuard, recorder: Recorder) -> None:
    """A pipeline's stage first calls its model to learn the shapes. That call would take the first batch's credit."""

    def unrecorded(*args: Any, **kwargs: Any) -> Hook:
        recorder.threads.loading.add(get_ident())
        try:
            yield
        finally:
            recorder.threads.loading.discard(get_ident())

    for name in ("_compute_outputs", "_shape_inference"):  # The second is its name in older releases of torch.
        guard.wrap_when_imported("torch.distributed.pipelining.stage", f"PipelineStage.{name}", unrecorded)


def intervene(guard: TorchGuard, recorder: Recorder) -> None:
    tape = recorder.config.tape
    if recorder.config.measures:
        kind = MeasuredResharding if tape and tape.plan else MeasuredTaping if tape else Measuring
        recorder.intervention = measuring = kind(recorder)
        if tape and tape.begin_after:
            recorder.intervention = BeforeResumePoint(recorder, measuring, tape.begin_after)
        switch_off_dropout()
        _pass_over_shape_inference(guard, recorder)
        _compile_only_models(guard, recorder, measuring)
    else:
        recorder.intervention = (Replaying if tape and tape.plan else ReplayTaping)(recorder)
    _watch_losses(guard, recorder)
