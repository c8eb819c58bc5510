"""Optimizers: their steps, schedules and state, and the calls round a step, whose order explains a later difference."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import weakref
from typing import Any

import torch
from torch.optim import lr_scheduler, swa_utils
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ...trace.format import UNREAD, Record
from .. import context, devices
from ..digest.shards import local
from ..digest.tensors import Later, now
from ..digest.transfers import number_later
from ..guard import Hook
from ..observe.entries import ChunkEntry, Entry, PartitionEntry
from ..observe.operations import OPERATIONS_GUARD
from ..observe.optimizers import WatchedOptimizer
from ..observe.registry import describe_stage
from ..recorder import Recorder
from ..torch_guard import GRAD_SCALER, TorchGuard, compiling, in_backward

_SCHEDULES = ("LRScheduler", "ReduceLROnPlateau", "SequentialLR", "ChainedScheduler", "CosineAnnealingWarmRestarts")
"""Those that have a `step` of their own."""
_ZERO, _ZERO_3 = "deepspeed.runtime.zero.stage_1_and_2", "deepspeed.runtime.zero.stage3"


class StepHooks:
    def __init__(self, guard: TorchGuard, recorder: Recorder) -> None:
        self.guard, self.recorder = guard, recorder
        # torch.distributed.checkpoint makes a step of nothing, so that the optimizer has a state to fill.
        self._dummies = set() if recorder.like_format_1 else {"_init_optim_state"}
        # So does DeepSpeed, for master weights. A plain trace has always counted that one.
        if recorder.config.measures:
            self._dummies.add("initialize_optimizer_states")
        register_optimizer_step_pre_hook(self.before_step)
        register_optimizer_step_post_hook(self.after_step)
        guard.wrap(GRAD_SCALER, "step", self.scaler_step)
        guard.wrap(torch.optim.Optimizer, "__init__", self.built)
        for name in ("state_dict", "load_state_dict"):
            guard.wrap(torch.optim.Optimizer, name, self.state_moved)
        for kind in (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau):
            guard.wrap(kind, "__init__", self.schedule_built)
        if not recorder.like_format_1:
            guard.wrap_when_imported(_ZERO, "DeepSpeedZeroOptimizer.__init__", self.zero_built)
            guard.wrap_when_imported(_ZERO, "DeepSpeedZeroOptimizer.step", self.zero_step)
            guard.wrap_when_imported(_ZERO_3, "DeepSpeedZeroOptimizer_Stage3.__init__", self.zero_3_built)
            guard.wrap_when_imported(_ZERO_3, "DeepSpeedZeroOptimizer_Stage3.step", self.zero_step)

    def before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if compiling():
            return None
        if devices.capturing():
            self.recorder.blind.add("a step that is replayed from a CUDA graph")
        if self.recorder.due_to_stop and self.recorder.ended:  # The script swallowed our SystemExit.
            os._exit(0)
        return self.guard.run(self._before, sys._getframe(1).f_code, optimizer, args, kwargs)

    def after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not compiling():
            self.guard.run(self._after, sys._getframe(1).f_code, optimizer)
            self.guard.stop()

    def _outermost(self, step: Any) -> bool:
        """One optimizer may wrap another. Told from the stack, so that a step that raises leaves nothing to undo."""
        found = [code for frame in context.frames() if (code := frame.f_code) is step or code.co_name in self._dummies]
        return len(found) == 1

    def _before(self, step: Any, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if not self._outermost(step):
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return self._gradients_ready(optimizer)

        # Lightning runs the update's last forward and backward inside the step, so the gradients come only then.
        def watched_closure() -> Any:
            loss = closure()
            self.guard.run(self._gradients_ready, optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": watched_closure}
        return (args[0], watched_closure, *args[2:]), kwargs

    def _gradients_ready(self, optimizer: Any) -> None:
        recorder = self.recorder
        if recorder.finish.begun:
            recorder.finish.refuse_step(optimizer)
        elif in_backward() and not recorder.like_format_1:  # All the steps inside one backward pass make one update.
            watched = recorder.optimizers.watch(optimizer)
            watched.stepped()
            recorder.window.inside_backward.append(watched)
            recorder.window.gradients_so_far.update(recorder.registry.read(watched.entries(), gradients=True))
        else:
            self._stepping(optimizer)

    def _stepping(self, optimizer: Any) -> None:
        recorder, registry = self.recorder, self.recorder.registry
        recorder.session.open()
        window, watched, known = recorder.window, recorder.optimizers.watch(optimizer), len(registry.entries)
        entries = watched.in_this_step()
        registry.note_initial([entry for entry in registry.entries[known:] + entries if entry.initial is None])
        recorder.events.note("step", watched.number)
        for group in optimizer.param_groups if recorder.config.optimizer_settings else ():
            group.update(recorder.config.optimizer_settings)
        if recorder.operations.due:
            OPERATIONS_GUARD.run(recorder.note_what_is_held)
        scale = getattr(optimizer, "grad_scale", None)
        if scale is not None and recorder.config.for_replay:
            # What a fused step would do first. A tape's gradients have no scale, whichever step wrote them.
            for gradient in (entry.grad for entry in entries if entry.grad is not None):
                local(gradient).data.div_(scale.reshape(()).to(gradient.device))
            scale = optimizer.grad_scale = None
        if recorder.reads(watched):
            window.step["gradients"] = self._gradients(watched, entries, scale)
        else:
            window.step.update(gradients=now(UNREAD | {"probe": None, "changed": False}), unread=now(True))
        if "optimizer" not in window.step:  # LBFGS comes here after each call of its closure.
            window.step["optimizer"] = watched.describe(len(recorder.optimizers.live()))
            window.step["state"] = watched.state_if_due()
            recorder.intervention.settings(optimizer)
        recorder.intervention.stepping(entries)

    def _gradients(self, watched: WatchedOptimizer, entries: list[Entry], scale: Any) -> Later[Record]:
        recorder, registry, window = self.recorder, self.recorder.registry, self.recorder.window
        if scale is None or recorder.like_format_1:
            read = registry.read_later(entries, gradients=True)
        else:  # A fused optimizer takes the loss scale out inside its step.
            gradients = {entry: grad for entry in entries if (grad := entry.grad) is not None}
            read = registry.summarise(gradients, lambda values: values / scale.reshape(()).to(values.device))
        earlier = window.gradients_so_far if watched.all_groups else {}
        raw, final, clip = window.probes.get(watched.number, now(None)), watched.gradient_probe(), window.clip

        def stage() -> Record:
            earlier.update(read())
            record = describe_stage(earlier) | {"probe": raw(), "changed": final() != raw()}
            if clip:
                norm, before = (clip["norm"]() if "norm" in clip else None), clip["before"].get(watched.number)
                record["clip"] = clip | {"before": before and before(), "norm": norm}
            return record

        # DeepSpeed steps once for each group, and each step's stage replaces the last before it could be asked for.
        return now(stage()) if watched.all_groups else stage

    def _after(self, step: Any, optimizer: Any) -> None:
        if self._outermost(step) and (self.recorder.like_format_1 or not in_backward()):
            # A scaler always calls a fused optimizer, and leaves it to skip the step when it is told of an overflow.
            self._stepped(optimizer, skipped=number_later(getattr(optimizer, "found_inf", False)))

    def _stepped(self, optimizer: Any, skipped: Later[Any]) -> None:
        watched = self.recorder.optimizers.watch(optimizer)
        if self.recorder.finish.begun:
            self.recorder.end_training()
        elif not watched.has_more_steps:
            watched.stepped()
            self.recorder.write_update(watched, skipped)

    def _after_overflow(self, optimizer: Any, updates: int) -> None:
        """The optimizer was not called, but the window is over all the same."""
        if self.recorder.updates == updates and self.recorder.window.micros and not self.recorder.finish.begun:
            self._stepping(optimizer)
            self._stepped(optimizer, skipped=now(True))

    def scaler_step(self, scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any) -> Hook:
        updates = self.recorder.updates
        yield
        if scaler.is_enabled():
            self._after_overflow(optimizer, updates)

    def built(self, optimizer: Any, /, *args: Any, **kwargs: Any) -> Hook:
        yield
        watched = self.recorder.optimizers.watch(optimizer, context.where())
        self.recorder.events.claim("optimizer")
        # Its state is read as it goes, since keeping it until exit would hold on to the script's memory.
        weakref.finalize(optimizer, self.guard.run, watched.retire).atexit = False

    def schedule_built(self, schedule: Any, /, *args: Any, **kwargs: Any) -> Hook:
        yield
        self.recorder.optimizers.scheduled(schedule, context.where())

    def state_moved(self, /, *args: Any, **kwargs: Any) -> Hook:
        yield
        self.recorder.optimizers.state_is_due()  # This may be a framework's wrapper round any of them.

    # DeepSpeed's ZeRO steps on a flat copy of each rank's share, one parameter group at a time. Unknown to us, those
    # would read as ranks that drift, and as several updates.

    def zero_built(self, zero: Any, /, *args: Any, **kwargs: Any) -> Hook:
        yield
        for group, partition in enumerate(zero.single_partition_of_fp32_groups):
            place = torch.distributed.get_rank(zero.real_dp_process_group[group])
            start = zero.parallel_partitioned_bit16_groups[group][place].storage_offset()
            entries = [(p, PartitionEntry(p, partition, p.storage_offset() - start)) for p in zero.bit16_groups[group]]
            self.recorder.registry.partitions.append((partition, entries))

    def zero_3_built(self, zero: Any, /, *args: Any, **kwargs: Any) -> Hook:
        yield
        if zero.swap_optimizer:
            self.recorder.blind.add("sharded parameters (DeepSpeed ZeRO 3, offloaded to NVMe)")
        for partition, parameters in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups):
            offsets = itertools.accumulate((p.ds_tensor.ds_numel for p in parameters), initial=0)
            entries = [(p, ChunkEntry(p, partition, offset)) for p, offset in zip(parameters, offsets)]
            self.recorder.registry.partitions.append((partition, entries))

    def zero_step(self, zero: Any, /, *args: Any, **kwargs: Any) -> Hook:
        watched, updates = self.recorder.optimizers.watch(zero.optimizer), self.recorder.updates
        watched.all_groups = groups = zero.optimizer.param_groups
        if flats := getattr(zero, "fp32_partitioned_groups_flat", None):  # Stage 3 leaves the groups empty.
            watched.all_groups = [groups[zero.sub_group_to_group_id[n]] | {"params": [f]} for n, f in enumerate(flats)]
        try:
            yield
        finally:
            watched.all_groups = None
        if zero.overflow:
            self._after_overflow(zero.optimizer, updates)


def watch_events(guard: TorchGuard, recorder: Recorder) -> None:
    """These calls change nothing that is recorded at once."""
    events, number = recorder.events, recorder.optimizers.number

    def cleared(owner: Any, /, *args: Any, **kwargs: Any) -> Hook:
        events.note("zero_grad", number(owner))
        yield from ()

    def unscaled(scaler: Any, optimizer: Any) -> Hook:
        if scaler.is_enabled():
            events.note("unscale", number(optimizer))
        yield from ()

    def advanced(takes_a_metric: bool, schedule: Any, /, *args: Any, **kwargs: Any) -> Hook:
        # A schedule steps once as it is built, which is no event of the loop.
        if not any(frame.f_code.co_name == "_initial_step" for frame in itertools.islice(context.frames(), 10)):
            placed = not takes_a_metric and any(value is not None for value in (*args, *kwargs.values()))
            events.note("schedule(epoch)" if placed else "schedule", number(getattr(schedule, "optimizer", None)))
        yield from ()

    def averaged(*args: Any, **kwargs: Any) -> Hook:
        events.note("average")
        yield from ()

    def loaded(what: str, /, *args: Any, **kwargs: Any) -> Hook:
        events.claim(f"load {what}")
        yield from ()

    loaders = {"optimizer": torch.optim.Optimizer, "schedule": lr_scheduler.LRScheduler, "scaler": GRAD_SCALER}
    for what, kind in (*loaders.items(), ("schedule", lr_scheduler.LambdaLR), ("schedule", lr_scheduler.SequentialLR)):
        guard.wrap(kind, "load_state_dict", functools.partial(loaded, what))
    guard.wrap(torch.optim.Optimizer, "zero_grad", cleared)
    guard.wrap(torch.nn.Module, "zero_grad", cleared)
    guard.wrap(GRAD_SCALER, "unscale_", unscaled)
    guard.wrap(swa_utils.AveragedModel, "update_parameters", averaged)
    for name in _SCHEDULES:
        guard.wrap(getattr(lr_scheduler, name), "step", functools.partial(advanced, name == "ReduceLROnPlateau"))
