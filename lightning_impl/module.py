"""What the LightningModules share: the model, the optimizer, and telling real examples from those that fill a batch.

They log with `logger=False`, because Lightning would number a resumed run's steps from 0. `Progress` passes the values
on to the loggers.
"""

from typing import Any

import lightning as L
import torch

from parity.workloads.interface import Workload
from parity.workloads.models import build_model, build_schedule, stepped_by


class RecipeModule(L.LightningModule):
    def __init__(self, workload: Workload, total_updates: int) -> None:
        super().__init__()
        self.workload, self.total_updates, self.updates_done = workload, total_updates, 0
        self.strict_loading = False  # A checkpoint has tied weights once.

    def setup(self, stage: str) -> None:
        self.model = build_model(self.workload)  # After the DataModule's setup, since a model may depend on its data.

    def on_validation_model_train(self) -> None:
        self.train()  # Lightning would only put the flags back, and a layer may do more in `train`, as LoRA's do.

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.updates_done = checkpoint["updates_done"]

    def configure_optimizers(self) -> Any:
        optimizer = self.workload.build_optimizer(self.model)
        schedule = build_schedule(self.workload, optimizer, self.total_updates, self.updates_done)
        if schedule is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_gradient_clipping(self, optimizer: Any, gradient_clip_val: Any = None, *_: Any, **__: Any) -> None:
        # Lightning's own clipping refuses a fused optimizer under mixed precision, even bf16, which scales nothing.
        if gradient_clip_val:
            torch.nn.utils.clip_grad_norm_(stepped_by(optimizer), gradient_clip_val)

    @property
    def validation_size(self) -> int:
        loader: Any = self.trainer.val_dataloaders
        return len(loader.dataset)

    def real(self, values: torch.Tensor, batch_idx: int) -> torch.Tensor:
        """Which rows of a validation batch count. Those past the end of the data set only fill the last batches."""
        first = (batch_idx * self.trainer.world_size + self.global_rank) * self.workload.recipe.batch_size
        return torch.arange(len(values), device=values.device) + first < self.validation_size

    def gather_in_order(self, batches: list[torch.Tensor]) -> torch.Tensor:
        """From each validation batch's rows on this rank, one row for each example."""
        if self.trainer.world_size == 1:
            return torch.cat(batches)
        gathered: Any = self.all_gather(torch.stack(batches).to(self.device))
        return gathered.transpose(0, 1).flatten(0, 2)[: self.validation_size]
