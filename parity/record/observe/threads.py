"""What each of the script's threads is in the middle of, and which one trains."""

from __future__ import annotations

import threading

import torch

from .calls import Call


class Threads:
    def __init__(self, all_train: bool) -> None:
        self.calls: dict[int, Call] = {}
        self.loading: set[int] = set()
        self.differentiating: set[int] = set()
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
