"""Optimizers and their schedules: who built them, their settings, and which tensors they train."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from ...trace.format import Record, spans
from .census import Census, Entry


def _setting(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 else "a tensor"
    if isinstance(value, (list, tuple)):
        return [_setting(item) for item in value[:8]]
    if isinstance(value, float):
        return float(value)
    if isinstance(value, str):
        return str(value)[:40]
    return value if value is None or isinstance(value, (bool, int)) else type(value).__name__


class Watched:
    def __init__(self, number: int, optimizer: Any, where: str | None) -> None:
        self.number, self.optimizer, self.where = number, weakref.ref(optimizer), where
        self.schedules: list[tuple[Any, str | None]] = []
        self._written: Record = {}

    def parameters(self) -> list[torch.Tensor]:
        groups = getattr(self.optimizer(), "param_groups", ())
        return [parameter for group in groups for parameter in group["params"]]

    def holds_gradients(self) -> bool:
        gradients = (p.grad for p in self.parameters() if p.grad is not None)
        return any(gradient.is_sparse or bool(gradient.any()) for gradient in gradients)

    def entries(self, census: Census) -> list[Entry]:
        return [census.parameter(parameter) for parameter in self.parameters() if parameter.requires_grad]

    def describe(self, census: Census, optimizers: int) -> Record:
        """The learning rates, and whatever else has changed since this optimizer's last update."""
        optimizer: Any = self.optimizer()
        groups, skipped = optimizer.param_groups, ("params", "param_names", "lr", "initial_lr")
        now: Record = {
            "class": type(optimizer).__name__,
            "where": self.where,
            "of": optimizers,
            "settings": [{str(k): _setting(v) for k, v in group.items() if k not in skipped} for group in groups],
            "members": [
                spans(sorted(census.parameter(p).number for p in group["params"] if p.requires_grad))
                for group in groups
            ],
        }
        record = {"number": self.number, "lr": [_setting(group.get("lr")) for group in groups]}
        live = [(schedule(), where) for schedule, where in self.schedules if schedule() is not None]
        if live:
            record["schedule_steps"] = _setting(getattr(live[-1][0], "last_epoch", None))
        now["schedule"] = {"class": type(live[-1][0]).__name__, "where": live[-1][1]} if live else None
        record.update({key: value for key, value in now.items() if self._written.get(key, ()) != value})
        self._written = now
        return record


class Optimizers:
    def __init__(self) -> None:
        self._watched: dict[int, Watched] = {}
        self._count = 0

    def watch(self, optimizer: Any, where: str | None = None) -> Watched:
        watched = self._watched.get(id(optimizer))
        if watched is None or watched.optimizer() is not optimizer:
            watched = self._watched[id(optimizer)] = Watched(self._count, optimizer, where)
            self._count += 1
        return watched

    def scheduled(self, schedule: Any, where: str | None) -> None:
        optimizer = schedule.optimizer
        while isinstance(inner := vars(optimizer).get("optimizer"), torch.optim.Optimizer):  # A framework's wrapper.
            optimizer = inner
        self.watch(optimizer).schedules.append((weakref.ref(schedule), where))

    def live(self) -> list[Watched]:
        self._watched = {key: watched for key, watched in self._watched.items() if watched.optimizer() is not None}
        return list(self._watched.values())
