"""Attaches the recorder to torch. Hooks call through unchanged, and the recorder's faults never reach the script."""

from __future__ import annotations

import atexit
import functools
import multiprocessing.util
import os
import sys
import time
import traceback
from collections.abc import Iterator
from threading import get_ident
from typing import Any, Callable

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import dataloader

from ...trace.format import Record
from .. import context
from ..observe.calls import Call
from ..observe.layers import first_summary, note_layer
from ..recorder import Recorder, is_redirected, is_wrapper

_compiling: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)


def wrap(owner: Any, name: str, hook: Callable[..., Any], *aliases: Any) -> None:
    """Replace `owner.name` by `hook(original, ...)`, there and in each of `aliases` that has the same function."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if _compiling() else hook(original, *args, **kwargs)

    for place in (owner, *aliases):
        if getattr(place, name, None) is original:
            setattr(place, name, wrapper)


class Hooks:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.on = True
        self.call: Call | None = None
        self.in_backward = self.stopped = False
        self.loading: set[int] = set()
        """Threads that are inside a loader, where a module is a transform and not a model."""
        self.step_depth = 0
        self.layers_at = recorder.settings.get("layers_at")

    def safely(self, action: Callable[..., Any], *args: Any) -> Any:
        if not self.on:
            return None
        try:
            return action(*args)
        except Exception as error:
            traceback.print_exc()
            self.on = False
            self.recorder.blind.add(
                f"update {self.recorder.updates + 1} onwards (the recorder failed: {type(error).__name__})"
            )
            return None

    def module_call(self, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Checkpointing runs forward passes inside backward.
        if self.in_backward or not self.on or (self.loading and get_ident() in self.loading):
            return original(module, *args, **kwargs)
        call, recorder = self.call, self.recorder
        layers = self.layers_at == recorder.updates + 1
        if call is not None:
            given = self.safely(first_summary, (args, kwargs)) if layers else None
            output = original(module, *args, **kwargs)
            call.inner(module, output)
            if given:
                name = recorder.census.module_names.get(id(module), type(module).__name__)
                self.safely(note_layer, call, module, name, given[0], output)
            return output
        if is_wrapper(module) or torch.jit.is_tracing():
            return original(module, *args, **kwargs)
        model = recorder.census.known(module) or self.safely(recorder.meet, module)
        if model is None or is_redirected(module):
            return original(module, *args, **kwargs)
        if not model.weighted:
            recorder.ran_loose(module)
            return original(module, *args, **kwargs)
        call = self.call = self.safely(recorder.calling, model, module, args, kwargs)
        try:
            output = original(module, *args, **kwargs)
        finally:
            self.call = None
        if layers:
            self.safely(note_layer, call, module, recorder.census.module_names[id(module)], None, output)
        self.safely(recorder.called, call, output)
        return output

    def backward(self, original: Any, tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self.in_backward:
            return original(tensors, *args, **kwargs)
        begun = self.safely(self.recorder.backward_begins, tensors)
        result = self.unseen(original, tensors, *args, **kwargs)
        if begun:
            self.safely(self.recorder.backward_done, *begun)
        return result

    def grad(self, original: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """A loss's gradient for the weights is a backward pass. One for a penalty or for the inputs is not."""
        inputs = tuple(inputs) if isinstance(inputs, Iterator) else inputs
        weights = isinstance(inputs, (list, tuple)) and all(isinstance(item, torch.nn.Parameter) for item in inputs)
        if weights and not args and not kwargs.get("create_graph"):
            return self.backward(original, outputs, inputs, **kwargs)
        return self.unseen(original, outputs, inputs, *args, **kwargs)

    def unseen(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        before, self.in_backward = self.in_backward, True
        try:
            return original(*args, **kwargs)
        finally:
            self.in_backward = before

    def clip(self, kind: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        limit = args[1] if len(args) > 1 else kwargs.get("max_norm", kwargs.get("clip_value"))
        self.safely(self.recorder.clipping, kind, limit)
        norm = original(*args, **kwargs)
        self.safely(self.recorder.clipped, args[2] if norm is None and len(args) > 2 else norm)
        return norm

    def before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if _compiling():
            return None
        if self.stopped:  # The script swallowed our SystemExit.
            os._exit(0)
        self.step_depth += 1
        if self.step_depth > 1:  # One optimizer wrapping another.
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return self.safely(self.recorder.stepping, optimizer)

        # Lightning runs the update's last forward and backward inside the step, so the gradients come only then.
        def watched_closure() -> Any:
            try:
                loss = closure()
            except BaseException:
                self.step_depth = 0
                raise
            self.safely(self.recorder.stepping, optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": watched_closure}
        return (args[0], watched_closure, *args[2:]), kwargs

    def after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if _compiling():
            return
        self.step_depth -= 1
        if not self.step_depth:
            self.close_update(optimizer, skipped=bool(getattr(optimizer, "found_inf", False)))

    def close_update(self, optimizer: Any, skipped: bool) -> None:
        if self.safely(self.recorder.stepped, optimizer, skipped):
            self.safely(self.recorder.end, "stopped")
            self.on, self.stopped = False, True
            raise SystemExit(0)

    def scaler_step(self, original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        updates = self.recorder.updates
        result = original(scaler, optimizer, *args, **kwargs)
        if self.recorder.updates == updates and self.recorder.micros and scaler.is_enabled():
            # Overflow: the scaler did not call the optimizer, but the window is over all the same.
            self.safely(self.recorder.stepping, optimizer)
            self.close_update(optimizer, skipped=True)
        return result

    def begin_pass(self, original: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        original(iterator, loader, *args, **kwargs)
        iterator._parity_pass = self.safely(self.recorder.loaders.begin, iterator, loader)

    def next_index(self, original: Any, iterator: Any) -> Any:
        indices = original(iterator)
        if source := getattr(iterator, "_parity_pass", None):
            source.asked.append(indices)
        return indices

    def next_batch(self, original: Any, iterator: Any) -> Any:
        source = getattr(iterator, "_parity_pass", None)
        if source is None or get_ident() in self.loading or not self.on:
            return original(iterator)
        self.recorder.loaders.advance(source)
        self.loading.add(get_ident())
        try:
            value = original(iterator)
            replaced = self.safely(self.recorder.fetched, source, iterator, value)
        finally:
            self.loading.discard(get_ident())
        return value if replaced is None else replaced

    def ddp_built(self, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        size, fixed = getattr(module, "bucket_bytes_cap", 0) >> 20, getattr(module, "find_unused_parameters", False)
        self.recorder.setup["DDP"] = f"{size} MB buckets, find_unused_parameters" if fixed else f"{size} MB buckets"

    def optimizer_built(self, original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self.safely(self.recorder.optimizers.watch, optimizer, context.where())

    def schedule_built(self, original: Any, schedule: Any, /, *args: Any, **kwargs: Any) -> None:
        original(schedule, *args, **kwargs)
        self.safely(self.recorder.optimizers.scheduled, schedule, context.where())

    def seeded(self, original: Any, seed: Any) -> Any:
        result = original(seed)
        self.recorder.seeds = [*self.recorder.seeds[-3:], {"seed": int(seed), "where": context.where()}]
        return result

    def state_loaded(self, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(module, *args, **kwargs)
        missing = set(getattr(result, "missing_keys", ()))
        self.recorder.census.loaded.update({id(p): p for name, p in module.named_parameters() if name not in missing})
        return result

    def state_asked(self, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not args and "destination" not in kwargs:  # Those are the calls for its submodules.
            self.safely(self.recorder.saving, module)
        return original(module, *args, **kwargs)

    def compile(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if args and callable(args[0]) and not isinstance(args[0], torch.nn.Module):
            self.recorder.compiled.append(getattr(args[0], "__name__", "?"))
        return original(*args, **kwargs)

    def forked(self) -> None:
        # A loader's worker must stay silent. Any other child of a process that has not trained may become a rank.
        frame: Any = sys._getframe()
        while frame is not None and not frame.f_globals.get("__name__", "").startswith("torch.utils.data"):
            frame = frame.f_back
        if frame is not None or self.recorder.session.writer is not None:
            self.on, self.recorder.ended = False, True
        else:
            self.recorder.session = type(self.recorder.session)(self.recorder.settings)

    def exiting(self) -> None:
        error = getattr(sys, "last_value", None)
        if self.recorder.session.writer and context.grouped():
            # Lets gloo's threads finish with their last tensors. Racing the interpreter's exit, they abort the process.
            time.sleep(0.1)
        self.recorder.end(type(error).__name__ if error else "finished")


def install(settings: Record) -> None:
    recorder = Recorder(settings)
    if "tape" in settings:
        from ..intervene.playback import Playback
        from ..intervene.tape import Taping

        recorder.companion = (Playback if "script" in settings else Taping)(recorder)
    hooks = Hooks(recorder)
    wrap(torch.nn.Module, "__call__", hooks.module_call)
    wrap(torch.nn.Module, "load_state_dict", hooks.state_loaded)
    wrap(torch.nn.Module, "state_dict", hooks.state_asked)
    wrap(torch.nn.parallel.DistributedDataParallel, "__init__", hooks.ddp_built)
    wrap(torch.autograd, "backward", hooks.backward)
    wrap(torch.autograd, "grad", hooks.grad)
    for name, kind in (("clip_grad_norm_", "norm"), ("clip_grad_value_", "value"), ("clip_grads_with_norm_", "norm")):
        wrap(torch.nn.utils, name, functools.partial(hooks.clip, kind), torch.nn.utils.clip_grad)
    wrap(torch.optim.Optimizer, "__init__", hooks.optimizer_built)
    wrap(torch.optim.lr_scheduler.LRScheduler, "__init__", hooks.schedule_built)
    wrap(getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler), "step", hooks.scaler_step)
    register_optimizer_step_pre_hook(hooks.before_step)
    register_optimizer_step_post_hook(hooks.after_step)
    for name, hook in (("__init__", hooks.begin_pass), ("_reset", hooks.begin_pass)):
        wrap(dataloader._BaseDataLoaderIter, name, hook)
    wrap(dataloader._BaseDataLoaderIter, "_next_index", hooks.next_index)
    wrap(dataloader._BaseDataLoaderIter, "__next__", hooks.next_batch)
    wrap(torch, "manual_seed", hooks.seeded, torch.random)
    wrap(torch, "compile", hooks.compile)
    os.register_at_fork(after_in_child=hooks.forked)
    atexit.register(hooks.exiting)
    # multiprocessing's forked children skip atexit, and run its own finalizers instead.
    multiprocessing.util.register_after_fork(
        hooks, lambda own: multiprocessing.util.Finalize(None, own.exiting, exitpriority=0)
    )
