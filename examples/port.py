"""original.py, ported to Lightning. It runs and it learns, but it has one mistake."""

from typing import Any

import lightning as L
import task
import torch


class Spirals(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = task.make_model()

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        points, labels = batch
        return torch.nn.functional.cross_entropy(self.model(points), labels)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, task.UPDATES)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule}}


trainer = L.Trainer(accelerator="cpu", max_epochs=task.EPOCHS, logger=False, enable_checkpointing=False)
trainer.fit(Spirals(), task.make_loader())
