"""The calls round a step that change nothing which is recorded at once: their order explains a later difference."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch
from torch.optim import lr_scheduler, swa_utils

from .. import context
from ..guard import Guard, Hook
from ..recorder import Recorder

_SCHEDULES = ("LRScheduler", "ReduceLROnPlateau", "SequentialLR", "ChainedScheduler", "CosineAnnealingWarmRestarts")


def attach(guard: Guard, recorder: Recorder) -> None:
    events, number = recorder.events, recorder.optimizers.number

    def cleared(owner: Any, /, *args: Any, **kwargs: Any) -> Hook:
        events.note("zero_grad", number(owner))
        yield from ()

    def unscaled(scaler: Any, optimizer: Any) -> Hook:
        if scaler.is_enabled():
            events.note("unscale", number(optimizer))
        yield from ()

    def advanced(takes_a_metric: bool, schedule: Any, /, *args: Any, **kwargs: Any) -> Hook:
        if not any(frame.f_code.co_name == "_initial_step" for frame in itertools.islice(context.frames(), 10)):
            placed = not takes_a_metric and any(value is not None for value in (*args, *kwargs.values()))
            events.note("schedule(epoch)" if placed else "schedule", number(getattr(schedule, "optimizer", None)))
        yield from ()

    def averaged(*args: Any, **kwargs: Any) -> Hook:
        events.note("average")
        yield from ()

    guard.wrap(torch.optim.Optimizer, "zero_grad", cleared)
    guard.wrap(torch.nn.Module, "zero_grad", cleared)
    guard.wrap(getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler), "unscale_", unscaled)
    guard.wrap(swa_utils.AveragedModel, "update_parameters", averaged)
    for name in _SCHEDULES:
        guard.wrap(getattr(lr_scheduler, name), "step", functools.partial(advanced, name == "ReduceLROnPlateau"))
