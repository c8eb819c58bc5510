"""Logging, and Parity's checkpoint format behind `trainer.save_checkpoint` and `ckpt_path`.

Lightning's own format holds neither each rank's random state and buffers, nor the place in the data. So a resumed run
is a new `fit`, whose DataModule starts at the saved position.
"""

from typing import Any

import lightning as L
import torch
from lightning.pytorch.plugins import CheckpointIO, MixedPrecision

from lightning_impl.modules import ExactSum
from parity.training.plan import Plan
from parity.training.progress import Progress
from parity.training.state import RankState, StartState, save

_SCALER = MixedPrecision.__qualname__


class LogAndSave(L.Callback):
    """Counts updates and epochs across resumes, logs, and says when to save and to stop.

    Not ModelCheckpoint, which saves before an epoch's validation: a run resumed from there would skip it.
    """

    def __init__(self, progress: Progress) -> None:
        self.progress, self.steps_seen = progress, 0
        self.losses: list[torch.Tensor] = []
        self.predictions: list[torch.Tensor] = []

    def on_train_start(self, *_: Any) -> None:
        self.progress.started()

    def on_train_batch_end(self, trainer: L.Trainer, module: L.LightningModule, *_: Any) -> None:
        progress = self.progress
        self.losses.append(trainer.callback_metrics["train_loss"])
        progress.batch_done()
        if trainer.global_step == self.steps_seen:  # Still accumulating.
            return
        self.steps_seen = trainer.global_step
        progress.update_done()
        if progress.loss_due:
            self._reduce_losses(module)
            self._log(trainer, progress.recent_loss())
        if progress.finished:
            trainer.should_stop = True  # Unlike max_steps, this validates before it stops.
        elif progress.save_due and not progress.epoch_done:
            self._reduce_losses(module)
            self._save(trainer)

    def on_validation_batch_end(self, trainer: L.Trainer, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        self.predictions += [] if outputs is None else [outputs]
        self.progress.alive()

    def on_validation_end(self, trainer: L.Trainer, module: Any) -> None:
        self._reduce_losses(module)
        logged = trainer.callback_metrics.items()
        metrics = {name.removeprefix("val_"): float(value) for name, value in logged if name.startswith("val_")}
        predictions = module.gather_in_order(self.predictions).tolist() if self.predictions else None
        self.predictions.clear()
        self._log(trainer, self.progress.evaluated(metrics, predictions))
        if self.progress.save_due and self.steps_seen:
            self._save(trainer)

    def _reduce_losses(self, module: L.LightningModule) -> None:
        """Only when they are wanted: `self.log(sync_dist=True)` would make the ranks meet on every step."""
        if self.losses:
            total = ExactSum().to(module.device)
            total.update(torch.stack(self.losses))
            self.progress.add_loss(float(total.compute()))
            self.losses.clear()

    def _log(self, trainer: L.Trainer, row: dict[str, float]) -> None:
        for logger in trainer.loggers:
            logger.log_metrics(row, step=self.progress.position.update)
            logger.save()

    def _save(self, trainer: L.Trainer) -> None:
        trainer.save_checkpoint(str(self.progress.plan.checkpoints), weights_only=False)


class ExactResume(L.Callback):
    """Adds to a checkpoint what Lightning leaves out, and puts it back."""

    def __init__(self, start: StartState) -> None:
        self.start = start

    def on_save_checkpoint(self, trainer: L.Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        ranks = [RankState.capture(module.model)] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(ranks, ranks[0])
        checkpoint.update(ranks=ranks, weights=module.model.state_dict(), optimizer=trainer.optimizers[0])

    def on_train_start(self, trainer: L.Trainer, module: Any) -> None:
        self.start.restore_optimizer(trainer.optimizers[0])
        # Here and no earlier, because setting up DDP applies the global seed again.
        self.start.restore_rank(trainer.global_rank, module.model)

    def on_validation_start(self, trainer: L.Trainer, module: Any) -> None:
        if trainer.state.fn == "validate":
            self.start.restore_rank(trainer.global_rank, module.model)


class PortableCheckpointIO(CheckpointIO):
    """The plan says where checkpoints go, and which one to start from."""

    def __init__(self, plan: Plan, start: StartState) -> None:
        self.plan, self.start = plan, start

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        weights, optimizer, ranks = (checkpoint[name] for name in ("weights", "optimizer", "ranks"))
        save(self.plan, self.start.position, weights, optimizer, checkpoint.get(_SCALER), ranks)

    def load_checkpoint(self, *_: Any, **__: Any) -> dict[str, Any]:
        return {
            "pytorch-lightning_version": L.__version__,
            "state_dict": {f"model.{name}": value for name, value in self.start.take_weights().items()},
            "updates_done": self.start.position.update,
            "optimizer_states": [],  # These would replace the recipe's settings, so ExactResume restores the moments.
            "lr_schedulers": [],
            **({_SCALER: self.start.scaler} if self.start.scaler else {}),
        }

    def remove_checkpoint(self, path: Any) -> None:
        """Nothing to do: saving prunes the older ones, once the new one is whole."""
