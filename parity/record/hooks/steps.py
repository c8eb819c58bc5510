"""Optimizers: their steps, their schedules and their state."""

from __future__ import annotations

import os
import sys
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .. import context
from ..guard import Guard, Hook
from ..phases.step import Step
from ..recorder import Recorder
from ..torch_guard import compiling
from .forward import in_backward


def attach(guard: Guard, recorder: Recorder) -> None:
    phase = Step(recorder)

    def outermost(step: Any) -> bool:
        """One optimizer may wrap another. Told from the stack, so that a step that raises leaves nothing to undo."""
        codes = [frame.f_code for frame in context.frames()]
        # torch.distributed.checkpoint makes a step of nothing, so that the optimizer has a state to fill.
        dummy = not recorder.like_format_1 and any(code.co_name == "_init_optim_state" for code in codes)
        return sum(code is step for code in codes) == 1 and not dummy

    def gradients_ready(optimizer: Any) -> None:
        if recorder.finish.begun:
            recorder.finish.refuse_step(optimizer)
        elif in_backward() and not recorder.like_format_1:
            phase.stepping_inside_backward(optimizer)
        else:
            phase.stepping(optimizer)

    def before(step: Any, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if not outermost(step):
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return gradients_ready(optimizer)

        # Lightning runs the update's last forward and backward inside the step, so the gradients come only then.
        def watched_closure() -> Any:
            loss = closure()
            guard.run(gradients_ready, optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": watched_closure}
        return (args[0], watched_closure, *args[2:]), kwargs

    def after(step: Any, optimizer: Any) -> None:
        if outermost(step) and (recorder.like_format_1 or not in_backward()):
            phase.stepped(optimizer, skipped=bool(getattr(optimizer, "found_inf", False)))

    def before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
        if compiling():
            return None
        if recorder.due_to_stop and recorder.ended:  # The script swallowed our SystemExit.
            os._exit(0)
        return guard.run(before, sys._getframe(1).f_code, optimizer, args, kwargs)

    def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not compiling():
            guard.run(after, sys._getframe(1).f_code, optimizer)
            guard.stop()

    def scaler_step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Hook:
        updates = recorder.updates
        yield
        if recorder.updates == updates and not recorder.finish.begun and recorder.window.micros and scaler.is_enabled():
            # Overflow: the scaler did not call the optimizer, but the window is over all the same.
            phase.stepping(optimizer)
            phase.stepped(optimizer, skipped=True)

    def built(optimizer: Any, /, *args: Any, **kwargs: Any) -> Hook:
        yield
        watched = recorder.optimizers.watch(optimizer, context.where())
        recorder.events.claim("optimizer")
        # Its state is read as it goes, since keeping it until exit would hold on to the script's memory.
        weakref.finalize(optimizer, guard.run, watched.retire, recorder.census).atexit = False

    def schedule_built(schedule: Any, /, *args: Any, **kwargs: Any) -> Hook:
        yield
        recorder.optimizers.scheduled(schedule, context.where())

    def state_moved(optimizer: Any, /, *args: Any, **kwargs: Any) -> Hook:
        yield
        recorder.optimizers.state_is_due()  # This may be a framework's wrapper round any of them.

    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)
    guard.wrap(getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler), "step", scaler_step)
    guard.wrap(torch.optim.Optimizer, "__init__", built)
    guard.wrap(torch.optim.Optimizer, "state_dict", state_moved)
    guard.wrap(torch.optim.Optimizer, "load_state_dict", state_moved)
    for kind in (torch.optim.lr_scheduler.LRScheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        guard.wrap(kind, "__init__", schedule_built)
