"""Saving and restoring: tensors and their files, random states, and copies of the model."""

from __future__ import annotations

import itertools
import os
import sys
from threading import get_ident
from typing import Any

import torch

from ...trace.format import hexed
from .. import context
from ..digest.tensors import digests
from ..guard import Hook
from ..recorder import Recorder
from ..torch_guard import TorchGuard, compiling, in_backward

_KEPT = 8


def _follow_files(guard: TorchGuard, recorder: Recorder) -> None:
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


def watch_saving(guard: TorchGuard, recorder: Recorder) -> None:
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

    guard.wrap(torch.nn.Module, "state_dict", state_asked)
    guard.wrap(torch, "save", torch_save, torch.serialization)
    for owner in (torch.jit, torch.jit.RecursiveScriptModule):
        guard.wrap(owner, "save", lambda m, f, *args, **kwargs: saving(m, f))
    for module, name in itertools.product(("safetensors.torch", "safetensors.numpy"), ("save_file", "save")):
        guard.wrap_when_imported(module, name, safetensors_save)


def watch_restoring(guard: TorchGuard, recorder: Recorder) -> None:
    """What tells a resumed run's faults apart."""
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
            state = hexed(digests([new_state])[0])
            # fork_rng and Lightning's isolate_rng put back what they took, and would pass for a checkpoint's state.
            if state not in recorder.window.detail.get("states_taken", ()):
                keep("states_set", [state, context.where()])

    def registered(module: Any, name: str, parameter: Any) -> None:
        if parameter is not None and not compiling():
            made[id(parameter)] = parameter

    def copied(*args: Any) -> Hook:
        parameter = yield
        made[id(parameter)] = parameter

    guard.wrap(torch, "get_rng_state", taken, torch.random)
    guard.wrap(torch, "set_rng_state", given, torch.random)
    # deepcopy fills a module's dictionaries itself, and registers nothing.
    guard.wrap(torch.nn.Parameter, "__deepcopy__", copied)
    torch.nn.modules.module.register_module_parameter_registration_hook(registered)
