"""Parity's checkpoint format, behind `accelerator.save_state` and `load_state`."""

from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object

from parity.training.checkpoint.state import RankState, Start, save
from parity.training.plan import Plan


class PortableAccelerator(Accelerator):
    """A subclass, since the hooks of `save_state` cannot keep it from pickling the optimizer beside our files."""

    def __init__(self, plan: Plan, start: Start, **settings: Any) -> None:
        super().__init__(**settings)
        self._plan, self._start = plan, start

    def keep(self, network: torch.nn.Module, optimizer: Any) -> None:
        """Says what to save and load. Call it after `prepare`."""
        self._network, self._optimizer = network, optimizer.optimizer

    def save_state(self) -> None:
        ranks = gather_object([RankState.capture(self._network)])
        if self.is_main_process:
            scaler = self.scaler.state_dict() if self.scaler else None
            save(self._plan, self._start.position, self._network.state_dict(), self._optimizer, scaler, ranks)

    def load_state(self) -> None:
        """For a new run, this only seeds the rank."""
        start = self._start
        if weights := start.take_weights():
            self._network.load_state_dict(weights, strict=False)
        start.restore_optimizer(self._optimizer)
        if self.scaler and start.scaler:
            self.scaler.load_state_dict(start.scaler)
        start.restore_rank(self.process_index, self._network)
