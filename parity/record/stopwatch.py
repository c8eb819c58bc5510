"""Times a training process from outside, and takes no digest until it exits."""

from __future__ import annotations

import atexit
import functools
import json
import os
import resource
import sys
import time
import traceback
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import dataloader

from ..trace.format import Record, hexed
from . import context, hooks
from .digest.digests import combine, digests
from .guard import Hook
from .hooks.guard import TorchGuard
from .session import Session

_UPDATES_IN_A_TURN = 3


class Stopwatch:
    def __init__(self, settings: Record) -> None:
        self.settings, self.session = settings, Session(settings)
        self.steps: list[list[float]] = []
        """For each update: when it ended, and its seconds of waiting for data, evaluating first and recording."""
        self.first_batch = self.waited = self.paused = self.recording = 0.0
        self.evaluating: list[float] = []
        self.parameters: list[torch.Tensor] = []
        self.rank = 0

    def now(self) -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.time()

    def next_batch(self, iterator: Any) -> Hook:
        start = time.time()
        self.first_batch = self.first_batch or start
        try:
            yield
        finally:
            if torch.is_grad_enabled():
                self.waited += time.time() - start
            else:
                self.evaluating = [(self.evaluating or [start])[0], time.time()]
                self.session.pulse(len(self.steps))

    def module_call(self, /, *args: Any, **kwargs: Any) -> Hook:
        if self.evaluating and not torch.is_grad_enabled():
            yield
            self.evaluating[1] = time.time()

    def evaluated(self) -> float:
        span, self.evaluating = self.evaluating, []
        return span[1] - span[0] if span else 0.0

    def after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self.steps.append([self.now() - self.paused, self.waited, self.evaluated(), self.recording])
        self.waited = self.recording = 0.0
        if not self.parameters:
            self.parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            self.rank = context.rank()
        self.session.pulse(len(self.steps))
        if self.settings["turns"] and (len(self.steps) - 1) % _UPDATES_IN_A_TURN == 0:
            self.give_way(**self.settings["turns"])

    def give_way(self, wake: str, wait: str) -> None:
        """Wake the next side of the relay, and sleep with the clock stopped until this one's next turn."""
        start = time.time()
        with open(f"{wake}-{self.rank}", "wb", buffering=0) as pipe:
            pipe.write(b".")
        with open(f"{wait}-{self.rank}", "rb", buffering=0) as pipe:
            pipe.read(1)
        self.paused += time.time() - start

    def recorder_acts(self, original: Any, *args: Any) -> Any:
        start = time.time()
        try:
            return original(*args)
        finally:
            self.recording += time.time() - start

    def exiting(self) -> None:
        if not self.steps:
            return
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        timing = {
            "first_batch": self.first_batch,
            "steps": self.steps,
            "last_evaluation": self.evaluated(),
            "memory": peak,
            "gpu_memory": torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else None,
            "weights": hexed(combine(*digests(self.parameters))),
        }
        with open(os.path.join(self.settings["timings"], f"{self.rank}.json"), "w") as file:
            json.dump(timing, file)


def install(settings: Record) -> None:
    watch = Stopwatch(settings)
    if settings.get("trace"):  # To measure what recording costs.
        recording: Any = hooks.install(settings)
        recording.run = functools.partial(watch.recorder_acts, recording.run)
    guard = TorchGuard(lambda error: traceback.print_exception(type(error), error, error.__traceback__))
    guard.wrap(dataloader._BaseDataLoaderIter, "__next__", watch.next_batch)
    guard.wrap(torch.nn.Module, "__call__", watch.module_call)
    register_optimizer_step_post_hook(lambda *step: guard.run(watch.after_step, *step))
    atexit.register(guard.run, watch.exiting)
