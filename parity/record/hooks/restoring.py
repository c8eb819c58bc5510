"""What tells a resumed run's faults apart: random states that are taken and set, and copies of the model."""

from __future__ import annotations

from threading import get_ident
from typing import Any

import torch

from ...trace.format import hexed
from .. import context
from ..digest.digests import digests
from ..guard import Guard, Hook
from ..recorder import Recorder
from ..torch_guard import compiling
from .forward import in_backward

_KEPT = 8


def attach(guard: Guard, recorder: Recorder) -> None:
    made = recorder.copies.made

    def keep(key: str, item: Any) -> None:
        others = [each for each in recorder.window.detail.get(key, ()) if each != item]
        recorder.window.detail[key] = [*others, item][-_KEPT:]

    def taken() -> Hook:
        if get_ident() not in recorder.threads.calls and not in_backward():
            keep("states_taken", hexed(digests([(yield)])[0]))

    def given(new_state: Any) -> Hook:
        if not (recorder.updates or recorder.window.micros or recorder.threads.calls or in_backward()):
            yield
            keep("states_set", [hexed(digests([new_state])[0]), context.where()])

    def registered(module: Any, name: str, parameter: Any) -> None:
        if parameter is not None and not compiling():
            made[id(parameter)] = parameter

    def copied(*args: Any) -> Hook:
        parameter = yield
        made[id(parameter)] = parameter

    guard.wrap(torch, "get_rng_state", taken, torch.random)
    guard.wrap(torch, "set_rng_state", given, torch.random)
    guard.wrap(torch.nn.Parameter, "__deepcopy__", copied)
    torch.nn.modules.module.register_module_parameter_registration_hook(registered)
