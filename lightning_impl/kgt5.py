"""KGT5: link prediction as text to text."""

from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_impl.data import DealtData
from lightning_impl.metrics import ExactMean, ExactSum
from lightning_impl.module import RecipeModule
from parity.workloads.kgt5 import HITS, Kgt5
from parity.workloads.text.tokens import Batch


class Kgt5Data(DealtData):
    """Prompts and answers, two for each triple, shuffled each epoch."""

    def setup(self, stage: str) -> None:
        self.train_queries, self.validation_queries = self.workload.examples()

    def train_dataloader(self) -> DataLoader:
        order = self.workload.arrange(self.train_queries, self.shuffled(len(self.train_queries)))
        return self.loader(self.train_queries, self.workload.collate, order, skip=self.position.batch)

    def val_dataloader(self) -> DataLoader:
        return self.loader(self.validation_queries, self.workload.collate, list(range(len(self.validation_queries))))


class Kgt5Module(RecipeModule):
    def __init__(self, workload: Kgt5, total_updates: int) -> None:
        super().__init__(workload, total_updates)
        ranked = ["filtered_mrr", *(f"filtered_hits@{k}" for k in HITS)] if workload.mrr else []
        self.rates: Any = torch.nn.ModuleDict({name: ExactMean() for name in ["hits@1", *ranked]})
        self.loss, self.examples = ExactMean(), ExactSum()

    def training_step(self, batch: Batch) -> torch.Tensor:
        loss: torch.Tensor = self.model(**batch).loss
        self.log("train_loss", loss, logger=False)
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> torch.Tensor:
        scores = self.workload.scores(self.model, batch)
        real, rates = self.real(scores["hit"], batch_idx), {"hits@1": scores["hit"]}
        if "rank" in scores:
            rates |= {"filtered_mrr": 1 / scores["rank"]} | {f"filtered_hits@{k}": scores["rank"] <= k for k in HITS}
        for name, metric in self.rates.items():
            metric.update(rates[name][real])
            self.log(f"val_{name}", metric, logger=False)
        self.loss.update(scores["loss"][real], scores["tokens"][real])
        self.examples.update(real)
        self.log_dict({"val_loss": self.loss, "val_examples": self.examples}, logger=False)
        return scores["prediction"]
