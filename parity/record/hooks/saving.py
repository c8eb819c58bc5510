"""Tensors that a script saves."""

from __future__ import annotations

import os
import sys
from typing import Any

import torch

from .. import context
from ..guard import Guard, Hook
from ..imports import when_imported
from ..recorder import Recorder


def _follow_files(guard: Guard, recorder: Recorder) -> None:
    def whole(path: Any) -> str:
        return "" if isinstance(path, int) else os.path.abspath(os.fsdecode(path))

    def copied(source: Any, target: Any, *_: Any) -> None:
        if whole(source) and whole(source) != whole(target):
            recorder.saves.copied(whole(source), whole(target))

    def removed(path: Any, folder: int | None = None) -> None:
        if folder in (None, -1) and whole(path):  # Or it is one of rmtree's steps, relative to a folder of its own.
            recorder.saves.removed(whole(path))

    def renamed(source: Any, target: Any, *_: Any) -> None:
        if whole(source) and whole(source) != whole(target):
            copied(source, target)
            recorder.saves.removed(whole(source), renamed=True)

    def linked(source: Any, target: Any, *_: Any) -> None:
        copied(os.path.join(os.path.dirname(whole(target)), os.fsdecode(source)), target)

    handlers: dict[str, Any] = {
        "shutil.copyfile": copied,
        "os.link": copied,
        "os.symlink": linked,
        "os.rename": renamed,
        "os.remove": removed,
        "shutil.rmtree": removed,
    }

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in handlers:
            guard.run(handlers[event], *arguments)

    sys.addaudithook(hook)


def attach(guard: Guard, recorder: Recorder) -> None:
    following: list[bool] = []

    def state_asked(module: Any, /, *args: Any, **kwargs: Any) -> Hook:
        if not args and "destination" not in kwargs:  # Those are the calls for its submodules.
            recorder.state_asked(module)
        yield

    def saving(value: Any, target: Any) -> Hook:
        if isinstance(value, (torch.TypedStorage, torch.UntypedStorage)):  # This is how pickle stores a tensor.
            return
        yield
        recorder.saved(value, context.path_of(target))
        if not following:  # An audit hook slows every `id` and `getattr` a little, so not before it is needed.
            following.append(True)
            _follow_files(guard, recorder)

    def torch_save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> Hook:
        return saving(obj, f)

    def safetensors_save(tensors: Any = None, filename: Any = None, *args: Any, **kwargs: Any) -> Hook:
        return saving(kwargs.get("tensor_dict", tensors), filename)

    def attach_safetensors(module: Any) -> None:
        guard.wrap(module, "save_file", safetensors_save)
        guard.wrap(module, "save", safetensors_save)

    guard.wrap(torch.nn.Module, "state_dict", state_asked)
    guard.wrap(torch, "save", torch_save, torch.serialization)
    for owner in (torch.jit, torch.jit.RecursiveScriptModule):
        guard.wrap(owner, "save", lambda m, f, *args, **kwargs: saving(m, f))
    for name in ("safetensors.torch", "safetensors.numpy"):
        when_imported(name, lambda module: guard.run(attach_safetensors, module))
