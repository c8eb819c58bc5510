"""MRPC: are two sentences paraphrases?"""

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryAccuracy, BinaryF1Score

from lightning_impl.data import DealtData
from lightning_impl.metrics import ExactMean, ExactSum
from lightning_impl.module import RecipeModule
from parity.workloads.interface import Workload
from parity.workloads.text.tokens import IGNORED, Batch


class MrpcData(DealtData):
    """Sentence pairs, shuffled each epoch."""

    def setup(self, stage: str) -> None:
        self.train_pairs, self.validation_pairs = self.workload.examples()

    def train_dataloader(self) -> DataLoader:
        order = self.workload.arrange(self.train_pairs, self.shuffled(len(self.train_pairs)))
        return self.loader(self.train_pairs, self.workload.collate, order, skip=self.position.batch)

    def val_dataloader(self) -> DataLoader:
        return self.loader(self.validation_pairs, self.workload.collate, list(range(len(self.validation_pairs))))


class MrpcModule(RecipeModule):
    def __init__(self, workload: Workload, total_updates: int) -> None:
        super().__init__(workload, total_updates)
        self.accuracy = BinaryAccuracy(ignore_index=IGNORED)
        self.f1 = BinaryF1Score(ignore_index=IGNORED)
        self.loss, self.examples = ExactMean(), ExactSum()

    def training_step(self, batch: Batch) -> torch.Tensor:
        loss: torch.Tensor = self.model(**batch).loss
        self.log("train_loss", loss, logger=False)
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> torch.Tensor:
        labels = batch.pop("labels")
        logits: torch.Tensor = self.model(**batch).logits.float()
        predictions, real = logits.argmax(-1), self.real(labels, batch_idx)
        self.accuracy.update(predictions, labels.masked_fill(~real, IGNORED))
        self.f1.update(predictions, labels.masked_fill(~real, IGNORED))
        self.loss.update(cross_entropy(logits, labels, reduction="none")[real])
        self.examples.update(real)
        metrics = {
            "val_accuracy": self.accuracy,
            "val_f1": self.f1,
            "val_loss": self.loss,
            "val_examples": self.examples,
        }
        self.log_dict(metrics, logger=False)
        return predictions
