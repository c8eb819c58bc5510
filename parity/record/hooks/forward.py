"""Calls of modules."""

from __future__ import annotations

from threading import get_ident
from typing import Any

import torch

from ..guard import Arguments, Guard, Hook
from ..observe.models import gathers, has_no_data, is_redirected, is_wrapper
from ..phases.forward import Forward
from ..recorder import Recorder


def in_backward() -> bool:
    """True on whichever thread autograd uses, which on a GPU is not the caller's."""
    return torch._C._current_graph_task_id() != -1


def attach(guard: Guard, recorder: Recorder) -> None:
    threads, phase = recorder.threads, Forward(recorder)

    def module_call(module: Any, /, *args: Any, **kwargs: Any) -> Hook:
        thread = get_ident()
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
            return
        if gathers(module) and not recorder.census.known(module.module):
            recorder.meet(module.module)
        # DataParallel's replicas run on threads of their own, as parts of the call that made them.
        if is_wrapper(module) or torch.jit.is_tracing() or getattr(module, "_is_replica", False):
            return
        if not threads.trains(module):
            call = phase.calling_aside(module, args, kwargs)
        elif has_no_data((args, kwargs)):
            return
        else:
            model = recorder.census.known(module) or recorder.meet(module)
            if is_redirected(module):
                return
            call = phase.calling(model, module, args, kwargs)
        if call is None:
            return
        threads.calls[thread], instead, call.instead = call, call.instead, None
        try:
            output = yield instead and Arguments((module, *instead[0]), instead[1])
        finally:
            del threads.calls[thread]
        phase.called(call, module, output)

    def functional_call(module: Any, *args: Any, **kwargs: Any) -> Hook:
        """Meets the module while it still has its own tensors."""
        if get_ident() not in threads.calls and not in_backward():
            recorder.functional_calls += 1
            if not recorder.census.known(module):
                recorder.meet(module, hollow=True)
        yield

    guard.wrap(torch.nn.Module, "__call__", module_call)
    guard.wrap(torch.nn.utils.stateless, "_functional_call", functional_call)
