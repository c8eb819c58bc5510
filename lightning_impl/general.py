"""Any workload, through its own loss, scores and metrics."""

from collections import defaultdict
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_impl.data import DealtData
from lightning_impl.module import RecipeModule
from parity.workloads.examples import load_examples, on_device


class GeneralData(DealtData):
    def setup(self, stage: str) -> None:
        self.train_set, self.validation_set = load_examples(self.workload)

    def train_dataloader(self) -> DataLoader:
        self.train_set.epoch, size = self.position.epoch, len(self.train_set)
        order = self.train_set.arranged(self.shuffled(size) if self.recipe.shuffle else list(range(size)))
        return self.loader(self.train_set, self.train_set.collate, order, skip=self.position.batch)

    def val_dataloader(self) -> DataLoader:
        return self.loader(self.validation_set, self.validation_set.collate, list(range(len(self.validation_set))))

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return on_device(batch, device)  # Lightning's own refuses a frozen dataclass.


class GeneralModule(RecipeModule):
    def training_step(self, batch: Any) -> torch.Tensor:
        loss = self.workload.loss(self.model, batch)
        self.log("train_loss", loss, logger=False)
        return loss

    def on_validation_epoch_start(self) -> None:
        self.scores: dict[str, list[torch.Tensor]] = defaultdict(list)

    def validation_step(self, batch: Any) -> torch.Tensor | None:
        scores = self.workload.scores(self.model, batch)
        for name, values in scores.items():
            self.scores[name].append(values)
        return scores.get("prediction")

    def on_validation_epoch_end(self) -> None:
        scores = {name: self.gather_in_order(batches).cpu() for name, batches in self.scores.items()}
        metrics = self.workload.metrics(scores) | {"examples": len(next(iter(scores.values())))}
        self.log_dict({f"val_{name}": float(value) for name, value in metrics.items()}, logger=False)
