"""Times a training process from outside, and takes no digest until it ends."""

from __future__ import annotations

import functools
import json
import os
import resource
import sys
import time
import weakref
from collections import deque
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..trace.format import combine, hexed
from . import context, devices, hooks
from .config import RecordConfig, Turns
from .digest.fields import leaves
from .digest.tensors import digests
from .guard import Guard, Hook
from .session import Lifetime, Session
from .torch_guard import compiling

_UPDATES_IN_A_TURN = 3


def _rows(value: Any) -> int:
    return next((len(tensor) for _, tensor in leaves(value) if tensor.dim()), 0)


class Stopwatch:
    def __init__(self, config: RecordConfig) -> None:
        assert config.timing
        self.config, self.timing, self.session = config, config.timing, Session(config)
        self.blind: set[str] = set()
        self.updates, self.due_to_stop, self.ended = 0, False, False
        self.steps: list[list[float]] = []
        """For each update, as `Mark` in bench/timing.py."""
        self.first_batch = self.waited = self.paused = 0.0
        self.fetched = self.given = 0
        self.counted = self.inside = False
        self.evaluating: list[float] = []
        self.parameters: list[torch.Tensor] = []
        self.rank = 0
        self.devices: set[torch.device] = set()
        """The accelerators that hold trained tensors."""
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()

    def now(self) -> float:
        for device in self.devices:
            devices.wait_for(device)
        return time.time()

    def next_index(self, iterator: Any) -> Hook:
        indices = yield
        if iterator._auto_collation:
            vars(iterator).setdefault("_parity_sizes", deque()).append(len(indices))

    def next_batch(self, iterator: Any) -> Hook:
        start = time.time()
        try:
            batch = yield
            sizes = vars(iterator).get("_parity_sizes")
            self.fetched += (sizes.popleft() if sizes else _rows(batch)) * torch.is_grad_enabled()
        finally:
            self.first_batch = self.first_batch or start
            if torch.is_grad_enabled():
                self.waited += time.time() - start
            else:
                self._evaluates(start)

    def _evaluates(self, start: float) -> None:
        self.evaluating = [(self.evaluating or [start])[0], time.time()]
        self.session.pulse(self.updates)

    def outermost_call(self, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Hook:
        start = time.time()
        self.first_batch = self.first_batch or start
        if torch.is_grad_enabled() and not self.counted and next(module.parameters(), None) is not None:
            self.given, self.counted = self.given + _rows([args, kwargs]), True
        yield
        if not torch.is_grad_enabled() and (self.evaluating or self._is_trained_and_resting(module)):
            self._evaluates(start)

    def _is_trained_and_resting(self, module: torch.nn.Module) -> bool:
        """Unlike a teacher or a target network, which run inside each update."""
        return not module.training and any(
            each is first for first in self.parameters[:1] for each in module.parameters()
        )

    def backward(self, /, *args: Any, **kwargs: Any) -> Hook:
        yield
        self.counted = False

    def evaluated(self) -> float:
        span, self.evaluating = self.evaluating, []
        return span[1] - span[0] if span else 0.0

    def after_step(self, step: Any, optimizer: Any) -> None:
        if sum(frame.f_code is step for frame in context.frames()) > 1:  # Inside another optimizer's step.
            return
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            self.devices.update(p.device for group in optimizer.param_groups for p in group["params"] if not p.is_cpu)
        figures = [self.waited, self.evaluated(), time.process_time(), self.fetched, self.given]
        self.steps.append([self.now() - self.paused, *figures])
        self.updates, self.waited, self.fetched, self.given = self.updates + 1, 0.0, 0, 0
        if not self.parameters:
            self.parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            self.session.start = context.describe()
            self.rank = self.session.start["rank"]
        self.session.pulse(self.updates)
        self.due_to_stop = self.updates == self.timing.stop_after
        if self.timing.turns and (self.updates - 1) % _UPDATES_IN_A_TURN == 0:
            self.give_way(self.timing.turns)

    def give_way(self, turns: Turns) -> None:
        """Wake the next side of the relay, and sleep with the clock stopped until this one's next turn."""
        start = time.time()
        with open(f"{turns.wake}-{self.rank}", "wb", buffering=0) as pipe:
            pipe.write(b".")
        with open(f"{turns.wait}-{self.rank}", "rb", buffering=0) as pipe:
            pipe.read(1)
        self.paused += time.time() - start

    def settle(self) -> None:
        pass

    def end(self, ending: str) -> None:
        if self.ended or not self.steps:
            return
        self.ended = True
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        timing = {
            "first_batch": self.first_batch or self.steps[0][0],
            "steps": self.steps,
            "last_evaluation": self.evaluated(),
            "memory": peak,
            "gpu_memory": max(filter(None, map(devices.peak_memory, self.devices)), default=None),
            "weights": "" if self.timing.stop_after else hexed(combine(*digests(self.parameters))),
            "failed": sorted(self.blind),
        }
        with open(os.path.join(self.timing.folder, f"{self.rank}.json"), "w") as file:
            json.dump(timing, file)
        self.session.pulse(self.updates, ending)


def _watch_outermost_calls(guard: Guard, watch: Stopwatch) -> None:
    """The calls inside are many, and must cost next to nothing."""
    original = torch.nn.Module.__call__

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if compiling() or watch.inside:
            return original(*args, **kwargs)
        watch.inside = True
        try:
            return guard.call(watch.outermost_call, original, args, kwargs)
        finally:
            watch.inside = False

    torch.nn.Module.__call__ = call  # type: ignore[method-assign]


def install(config: RecordConfig) -> None:
    watch = Stopwatch(config)
    if config.trace:  # To measure what recording costs.
        hooks.install(config)
    guard = Lifetime(watch).guard

    def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not compiling():
            guard.run(watch.after_step, sys._getframe(1).f_code, optimizer)
            guard.stop()

    guard.wrap(_BaseDataLoaderIter, "_next_index", watch.next_index)
    guard.wrap(_BaseDataLoaderIter, "__next__", watch.next_batch)
    guard.wrap(torch.autograd, "backward", watch.backward)
    _watch_outermost_calls(guard, watch)
    register_optimizer_step_post_hook(after_step)
