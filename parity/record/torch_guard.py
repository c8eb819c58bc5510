"""The guard, for hooks that run among torch's transforms, modes and compilers."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch.jit import _builtins

from . import devices
from .guard import Guard, Hook

compiling: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)
_transform = torch._C._functorch.peek_interpreter_stack
_dispatch_modes, _function_modes = torch._C._len_torch_dispatch_stack, torch._C._len_torch_function_stack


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
            return original(*args, **kwargs) if compiling() else self.call(hook, original, args, kwargs)

        # TorchScript knows its operators by identity, and would otherwise try to compile the wrapper.
        if operator := _builtins._find_builtin(original):
            _builtins._register_builtin(wrapper, operator)
        return wrapper
