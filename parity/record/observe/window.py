"""What is under way: each thread's call, and the micro-batches and events since the last update."""

from __future__ import annotations

import threading
from typing import Any

import torch

from ...trace.format import MAX_MICRO_BATCHES, Record, Summary, combine, hexed
from .. import context
from ..digest.tensors import Later, now, of_text
from ..digest.transfers import Backlog
from .calls import Call
from .entries import Entry
from .optimizers import WatchedOptimizer

_KEPT = 32
"""So many from each end of a long update."""


class Threads:
    """What each of the script's threads is in the middle of, and which one trains."""

    def __init__(self, all_train: bool) -> None:
        self.calls: dict[int, Call] = {}
        self.loading: set[int] = set()
        self.trainer: int | None = None
        self._all_train = all_train

    def trains(self, module: torch.nn.Module) -> bool:
        """Whether this call is on the training thread. Another's calls come at no fixed place among the updates."""
        thread = threading.get_ident()
        if self._all_train or thread == (self.trainer or threading.main_thread().ident):
            return True
        if torch.is_grad_enabled() and module.training and any(p.requires_grad for p in module.parameters()):
            self.trainer = thread
        return thread == self.trainer


class Events:
    """What a loop does in each update, in order: clearing, backward, unscaling, clipping, stepping and averaging."""

    def __init__(self) -> None:
        self._now: list[list[Any]] = []
        self._own: set[str] = set()
        self._told: dict[Any, Any] = {}

    def note(self, name: str, optimizer: int | None = None) -> None:
        self.claim(name)
        event = [name, context.where(), optimizer]
        if [event] != self._now[-1:]:
            self._now.append(event)
            del self._now[_KEPT:-_KEPT]

    def claim(self, name: str) -> None:
        """Note whether the script does this itself, or leaves it to a framework."""
        if name not in self._own and (frame := context.caller()) and context.is_the_users(frame):
            self._own.add(name)

    def saw(self, name: str) -> None:
        """Whoever did it. A fix must not ask for what a script does already."""
        self._own.add(name)

    def take(self, optimizer: int) -> Record:
        """What has changed since this optimizer's last update."""
        news = {}
        for name, key, value in (("events", optimizer, self._now), ("own", None, sorted(self._own))):
            if self._told.get(key) != value:
                news[name] = self._told[key] = value
        self._now = []
        return news


def _digests(micro: Record) -> tuple[int, int]:
    """Of the data that a micro-batch's models were given, and of its loss."""
    inputs = micro["batches"][0]["fields"] if micro.get("inputs") == "batch" else micro.get("inputs", [])
    return of_text([field[2] for field in inputs[:1]] + [micro["loss"].get("target")]), int(micro["loss"]["digest"], 16)


class Window:
    """What has happened since the last update."""

    def __init__(self) -> None:
        self.micros: list[Record] = []
        self.seeds: list[Record] = []
        self.edited: Later[str | None] = now(None)
        self.clip: Record | None = None
        self.probes: dict[int, Later[str | None]] = {}
        """By optimizer: a sample of its gradients, as the last backward pass left them."""
        self.step: dict[str, Later[Any]] = {}
        self.detail: Record = {}
        self.inside_backward: list[WatchedOptimizer] = []
        self.gradients_so_far: dict[Entry, Summary] = {}
        self._later = self._later_data = self._later_losses = 0

    def add(self, micro: Record, backlog: Backlog) -> None:
        """`micro` is filled in by what is in the backlog."""
        if self.clip:
            self.detail["clipped_early"] = self.clip["where"] or ""
        self.clip = None
        if len(self.micros) < MAX_MICRO_BATCHES:
            self.micros.append(micro)
        else:
            backlog.add(lambda: self._fold(micro))

    def _fold(self, micro: Record) -> None:
        data, loss = _digests(micro)
        self._later += 1
        self._later_data, self._later_losses = combine(self._later_data, data), combine(self._later_losses, loss)

    def later(self) -> Record | None:
        """The micro-batches that are past the limit, as one."""
        if not self._later:
            return None
        return {"count": self._later, "data": hexed(self._later_data), "losses": hexed(self._later_losses)}

    def unused(self) -> Record | None:
        """At exit: the backward passes that no step has followed, as a saliency map's are."""
        if not self.micros:
            return None
        outputs = [[micro["loss"]["digest"], micro.get("last")] for micro in self.micros]
        return {
            "count": len(self.micros) + self._later,
            "digest": hexed(combine(of_text(outputs), self._later_losses)),
            "loss": sum(abs(micro["loss"]["value"]) for micro in self.micros),
        }
