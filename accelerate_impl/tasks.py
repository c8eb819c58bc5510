"""The loss, scores and metrics of any workload, and those of the built-in ones, written out."""

from typing import Any

import torch
from torch.nn.functional import cross_entropy

from parity.workloads.interface import Workload
from parity.workloads.kgt5 import HITS, Kgt5
from parity.workloads.mrpc import Mrpc
from parity.workloads.polarity import Polarity
from parity.workloads.run_contract import Objective

Scores = dict[str, torch.Tensor]


def mean(values: torch.Tensor) -> float:
    return float(values.double().mean())


class Task:
    """What the loop needs from a workload, as any workload gives it."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload

    def trained(self, network: torch.nn.Module) -> torch.nn.Module:
        """The module to give to `prepare`."""
        # Accelerate's autocast ends with the prepared module's forward, and Lightning's covers the loss too.
        return Objective(self.workload, network)

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        return model(batch)

    def scores(self, network: Any, batch: Any) -> Scores:
        """One row for each example."""
        return self.workload.scores(network, batch)

    def metrics(self, scores: Scores) -> dict[str, float]:
        return self.workload.metrics(scores)


class TextTask(Task):
    """A model of transformers, which computes its own loss."""

    def trained(self, network: torch.nn.Module) -> torch.nn.Module:
        return network

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        return model(**batch).loss


class ClassifierTask(TextTask):
    """Two labels, as in sentence polarity."""

    def scores(self, network: Any, batch: Any) -> Scores:
        labels = batch.pop("labels")
        logits = network(**batch).logits.float()
        loss = cross_entropy(logits, labels, reduction="none")
        return {"loss": loss, "prediction": logits.argmax(-1), "label": labels}

    def metrics(self, scores: Scores) -> dict[str, float]:
        return {"accuracy": mean(scores["prediction"] == scores["label"]), "loss": mean(scores["loss"])}


class MrpcTask(ClassifierTask):
    """MRPC: are two sentences paraphrases?"""

    def metrics(self, scores: Scores) -> dict[str, float]:
        predicted, actual = scores["prediction"] == 1, scores["label"] == 1
        f1 = 2 * int((predicted & actual).sum()) / max(1, int(predicted.sum() + actual.sum()))
        return {"accuracy": mean(predicted == actual), "f1": f1, "loss": mean(scores["loss"])}


class Kgt5Task(TextTask):
    """KGT5: link prediction as text to text."""

    def metrics(self, scores: Scores) -> dict[str, float]:
        metrics = {"hits@1": mean(scores["hit"])}
        if "rank" in scores:
            metrics["filtered_mrr"] = mean(1 / scores["rank"])
            metrics |= {f"filtered_hits@{k}": mean(scores["rank"] <= k) for k in HITS}
        return metrics | {"loss": float(scores["loss"].double().sum()) / int(scores["tokens"].sum())}


BUILT_IN: dict[type, type[Task]] = {Mrpc: MrpcTask, Polarity: ClassifierTask, Kgt5: Kgt5Task}
