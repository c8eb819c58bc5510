"""Logging, stopping and checkpoints, on Lightning's public hooks.

Lightning's own checkpoint restores neither random state nor the place in the data. So a resumed run is a new `fit`
that is handed the saved state, and the journal counts updates and epochs across both.
"""

from typing import Any

import lightning as L
import torch

from lightning_impl.base import WorkloadModule
from parity.training.checkpoint import random_state, state


class Bookkeeping(L.Callback):
    def __init__(self, module: WorkloadModule) -> None:
        self.module, self.journal, self.steps_seen = module, module.journal, 0

    def on_fit_start(self, trainer: L.Trainer, *_: Any) -> None:
        self.module.start.restore_scaler(getattr(trainer.precision_plugin, "scaler", None))

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        journal = self.journal
        journal.batch_done()
        if trainer.global_step == self.steps_seen:  # Still accumulating.
            return
        self.steps_seen = trainer.global_step
        journal.update_done()
        if journal.loss_due:
            journal.add_loss(self.module.reduce_train_loss())
            self._log(trainer, journal.recent_loss())
        if journal.finished:
            trainer.should_stop = True  # Unlike max_steps, this validates before it stops.
        elif journal.save_due and not journal.epoch_done:
            journal.add_loss(self.module.reduce_train_loss())
            self._save(trainer)

    def on_validation_epoch_end(self, trainer: L.Trainer, *_: Any) -> None:
        self.journal.add_loss(self.module.reduce_train_loss())
        self._log(trainer, self.journal.evaluated(*self.module.validation_results()))
        if self.journal.save_due and self.steps_seen:
            self._save(trainer)

    def _log(self, trainer: L.Trainer, row: dict[str, float]) -> None:
        for logger in trainer.loggers:
            logger.log_metrics(row, step=self.journal.position.update)
            logger.save()

    def _save(self, trainer: L.Trainer) -> None:
        states = [random_state.capture()] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(states, states[0])
        if trainer.is_global_zero:
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            state.save(
                self.journal.plan, self.journal.position, self.module.model, trainer.optimizers[0], scaler, states
            )
