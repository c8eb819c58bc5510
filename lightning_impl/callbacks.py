"""Counts updates and epochs across resumes, logs, and says when to save and to stop."""

from typing import Any

import lightning as L
import torch

from lightning_impl.metrics import ExactSum
from parity.training.journal import Journal


class Progress(L.Callback):
    """Not ModelCheckpoint, which saves before an epoch's validation: a run resumed from there would skip it."""

    def __init__(self, journal: Journal) -> None:
        self.journal, self.steps_seen = journal, 0
        self.losses: list[torch.Tensor] = []
        self.predictions: list[torch.Tensor] = []

    def on_train_start(self, *_: Any) -> None:
        self.journal.started()

    def on_train_batch_end(self, trainer: L.Trainer, module: L.LightningModule, *_: Any) -> None:
        journal = self.journal
        self.losses.append(trainer.callback_metrics["train_loss"])
        journal.batch_done()
        if trainer.global_step == self.steps_seen:  # Still accumulating.
            return
        self.steps_seen = trainer.global_step
        journal.update_done()
        if journal.loss_due:
            self._reduce_losses(module)
            self._log(trainer, journal.recent_loss())
        if journal.finished:
            trainer.should_stop = True  # Unlike max_steps, this validates before it stops.
        elif journal.save_due and not journal.epoch_done:
            self._reduce_losses(module)
            self._save(trainer)

    def on_validation_batch_end(self, trainer: L.Trainer, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        self.predictions += [] if outputs is None else [outputs]
        self.journal.alive()

    def on_validation_end(self, trainer: L.Trainer, module: Any) -> None:
        self._reduce_losses(module)
        logged = trainer.callback_metrics.items()
        metrics = {name.removeprefix("val_"): float(value) for name, value in logged if name.startswith("val_")}
        predictions = module.gather_in_order(self.predictions).tolist() if self.predictions else None
        self.predictions.clear()
        self._log(trainer, self.journal.evaluated(metrics, predictions))
        if self.journal.save_due and self.steps_seen:
            self._save(trainer)

    def _reduce_losses(self, module: L.LightningModule) -> None:
        """Only when they are wanted: `self.log(sync_dist=True)` would make the ranks meet on every step."""
        if self.losses:
            total = ExactSum().to(module.device)
            total.update(torch.stack(self.losses))
            self.journal.add_loss(float(total.compute()))
            self.losses.clear()

    def _log(self, trainer: L.Trainer, row: dict[str, float]) -> None:
        for logger in trainer.loggers:
            logger.log_metrics(row, step=self.journal.position.update)
            logger.save()

    def _save(self, trainer: L.Trainer) -> None:
        trainer.save_checkpoint(str(self.journal.plan.checkpoints), weights_only=False)
