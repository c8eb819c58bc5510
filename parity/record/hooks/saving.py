"""Tensors that a script saves."""

from __future__ import annotations

from typing import Any

import torch

from .. import context
from ..guard import Guard, Hook
from ..imports import when_imported
from ..recorder import Recorder


def attach(guard: Guard, recorder: Recorder) -> None:
    def state_asked(module: Any, /, *args: Any, **kwargs: Any) -> Hook:
        if not args and "destination" not in kwargs:  # Those are the calls for its submodules.
            recorder.state_asked(module)
        yield

    def saving(value: Any, target: Any) -> Hook:
        if isinstance(value, (torch.TypedStorage, torch.UntypedStorage)):  # This is how pickle stores a tensor.
            return
        yield
        recorder.saved(value, context.path_of(target))

    def torch_save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> Hook:
        return saving(obj, f)

    def safetensors_save(tensors: Any, filename: Any = None, *args: Any, **kwargs: Any) -> Hook:
        return saving(tensors, filename)

    def attach_safetensors(module: Any) -> None:
        guard.wrap(module, "save_file", safetensors_save)
        guard.wrap(module, "save", safetensors_save)

    guard.wrap(torch.nn.Module, "state_dict", state_asked)
    guard.wrap(torch, "save", torch_save, torch.serialization)
    when_imported("safetensors.torch", lambda module: guard.run(attach_safetensors, module))
