"""The guard, for hooks that run among torch's transforms, modes and compilers."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch.jit import _builtins

from . import devices
from .guard import Guard, Hook
from .imports import when_imported

compiling: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)
_transform = torch._C._functorch.peek_interpreter_stack
GRAD_SCALER = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)  # It moved in torch 2.3.
_dispatch_modes, _function_modes = torch._C._len_torch_dispatch_stack, torch._C._len_torch_function_stack


def in_backward() -> bool:
    """True on whichever thread autograd uses, which on a GPU is not the caller's."""
    return torch._C._current_graph_task_id() != -1


def stand_in_for(original: Any, wrapper: Any) -> None:
    """TorchScript knows its operators by identity, and would otherwise try to compile the wrapper."""
    if operator := _builtins._find_builtin(original):
        _builtins._register_builtin(wrapper, operator)


class TorchGuard(Guard):
    def run(self, action: Callable[..., Any], *args: Any) -> Any:
        return None if devices.capturing() else super().run(action, *args)

    def perform(self, action: Callable[..., Any], *args: Any) -> Any:
        """Our own arithmetic must not be batched by vmap, counted by a FLOP counter, or moved to a default device."""
        if _transform() is None and not _dispatch_modes() and not _function_modes():
            return action(*args)
        with torch._C._DisableFuncTorch(), torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            return action(*args)

    def wrapper(self, original: Any, hook: Callable[..., Hook]) -> Callable[..., Any]:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # The compiler traces wrappers too. Our code would break its graph, and fail under fullgraph=True.
            return original(*args, **kwargs) if compiling() else self.call(hook, original, args, kwargs)

        stand_in_for(original, wrapper)
        return wrapper

    def wrap_when_imported(self, module: str, path: str, hook: Callable[..., Hook]) -> None:
        """`path` is a function of that module, or a class and its method."""

        def wrap(found: Any) -> None:
            kind, _, name = path.rpartition(".")
            self.wrap(getattr(found, kind, None) if kind else found, name, hook)

        when_imported(module, lambda found: self.run(wrap, found))
