"""KGT5: link prediction as text to text."""

from typing import Any

import torch

from accelerate_impl.task import Scores, Task, mean
from parity.workloads.kgt5 import HITS


class Kgt5Task(Task):
    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        return model(**batch).loss

    def scores(self, network: Any, batch: Any) -> Scores:
        return self.workload.scores(network, batch)

    def metrics(self, scores: Scores) -> dict[str, float]:
        metrics = {"hits@1": mean(scores["hit"])}
        if "rank" in scores:
            metrics["filtered_mrr"] = mean(1 / scores["rank"])
            metrics |= {f"filtered_hits@{k}": mean(scores["rank"] <= k) for k in HITS}
        return metrics | {"loss": float(scores["loss"].double().sum()) / int(scores["tokens"].sum())}
