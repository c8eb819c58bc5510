"""The built-in workloads, written out in Lightning with metrics of their own."""

from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryAccuracy, BinaryF1Score

from lightning_impl.modules import ExactMean, ExactSum, RecipeModule, ShardedData
from parity.workloads.interface import Workload
from parity.workloads.kgt5 import HITS, Kgt5
from parity.workloads.text.tokens import IGNORED, Batch


class TextData(ShardedData):
    """Tokenised sentences, pairs of them, or prompts and answers."""

    def setup(self, stage: str) -> None:
        self.train_set, self.validation_set = self.workload.examples()

    def train_dataloader(self) -> DataLoader:
        order = self.workload.arrange(self.train_set, self.epoch_order(len(self.train_set)))
        return self.loader(self.train_set, self.workload.collate, order, skip=self.position.batch)

    def val_dataloader(self) -> DataLoader:
        return self.loader(self.validation_set, self.workload.collate, list(range(len(self.validation_set))))


class TextModule(RecipeModule):
    """A model of transformers, which computes its own loss."""

    def __init__(self, workload: Workload, total_updates: int) -> None:
        super().__init__(workload, total_updates)
        self.rates: Any = torch.nn.ModuleDict()
        self.loss, self.examples = ExactMean(), ExactSum()

    def training_step(self, batch: Batch) -> torch.Tensor:
        loss: torch.Tensor = self.model(**batch).loss
        self.log("train_loss", loss, logger=False)
        return loss

    def log_metrics(self) -> None:
        metrics = {**self.rates, "loss": self.loss, "examples": self.examples}
        self.log_dict({f"val_{name}": metric for name, metric in metrics.items()}, logger=False)


class ClassifierModule(TextModule):
    """Two labels, as in sentence polarity."""

    def __init__(self, workload: Workload, total_updates: int) -> None:
        super().__init__(workload, total_updates)
        self.rates["accuracy"] = BinaryAccuracy(ignore_index=IGNORED)

    def validation_step(self, batch: Batch, batch_idx: int) -> torch.Tensor:
        labels = batch.pop("labels")
        logits: torch.Tensor = self.model(**batch).logits.float()
        predictions, real = logits.argmax(-1), self.real(labels, batch_idx)
        for metric in self.rates.values():
            metric.update(predictions, labels.masked_fill(~real, IGNORED))
        self.loss.update(cross_entropy(logits, labels, reduction="none")[real])
        self.examples.update(real)
        self.log_metrics()
        return predictions


class MrpcModule(ClassifierModule):
    """MRPC: are two sentences paraphrases? Its classes are of unequal size, so it reports F1 too."""

    def __init__(self, workload: Workload, total_updates: int) -> None:
        super().__init__(workload, total_updates)
        self.rates["f1"] = BinaryF1Score(ignore_index=IGNORED)


class Kgt5Module(TextModule):
    """KGT5: link prediction as text to text."""

    def __init__(self, workload: Kgt5, total_updates: int) -> None:
        super().__init__(workload, total_updates)
        ranked = ["filtered_mrr", *(f"filtered_hits@{k}" for k in HITS)] if workload.mrr else []
        self.rates.update({name: ExactMean() for name in ["hits@1", *ranked]})

    def validation_step(self, batch: Batch, batch_idx: int) -> torch.Tensor:
        scores = self.workload.scores(self.model, batch)
        real, rates = self.real(scores["hit"], batch_idx), {"hits@1": scores["hit"]}
        if "rank" in scores:
            rates |= {"filtered_mrr": 1 / scores["rank"]} | {f"filtered_hits@{k}": scores["rank"] <= k for k in HITS}
        for name, metric in self.rates.items():
            metric.update(rates[name][real])
        self.loss.update(scores["loss"][real], scores["tokens"][real])
        self.examples.update(real)
        self.log_metrics()
        return scores["prediction"]
