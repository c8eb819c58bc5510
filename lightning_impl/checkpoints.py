"""Parity's checkpoint format, behind `trainer.save_checkpoint` and `ckpt_path`.

Lightning's own holds neither each rank's random state and buffers, nor the place in the data. So a resumed run is a new
`fit`, whose DataModule starts at the saved position.
"""

from typing import Any

import lightning as L
import torch
from lightning.pytorch.plugins import CheckpointIO, MixedPrecision

from parity.training.checkpoint.state import RankState, Start, save
from parity.training.plan import Plan

_SCALER = MixedPrecision.__qualname__


class ExactResume(L.Callback):
    """Adds to a checkpoint what Lightning leaves out, and puts it back."""

    def __init__(self, start: Start) -> None:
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

    def __init__(self, plan: Plan, start: Start) -> None:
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
