"""A LightningModule for each workload."""

from typing import Any

import torch
from torch.nn import ModuleDict
from torchmetrics.classification import BinaryAccuracy, BinaryF1Score

from lightning_impl.base import ExactSum, WorkloadModule
from parity.training.checkpoint.state import Start
from parity.training.journal import Journal
from parity.workloads.examples import IGNORED, Batch
from parity.workloads.scoring import HITS, LinkScorer, classify


def _drain(metrics: Any) -> dict[str, float]:
    values = {name: float(metric.compute()) for name, metric in metrics.items()}
    for metric in metrics.values():
        metric.reset()
    return values


class PolarityModule(WorkloadModule):
    def __init__(self, journal: Journal, start: Start) -> None:
        super().__init__(journal, start)
        self.rates: Any = ModuleDict({"accuracy": BinaryAccuracy(ignore_index=IGNORED)})
        self.totals: Any = ModuleDict({"loss": ExactSum(), "examples": ExactSum()})

    def score(self, batch: Batch) -> Batch:
        return classify(self.model, batch)

    def count(self, scores: Batch, real: torch.Tensor) -> None:
        for metric in self.rates.values():
            metric.update(scores["prediction"], scores["label"].masked_fill(~real, IGNORED))
        self.totals["loss"].update(scores["loss"][real])
        self.totals["examples"].update(real)

    def summarise(self) -> dict[str, float]:
        totals = _drain(self.totals)
        return _drain(self.rates) | {"loss": totals["loss"] / totals["examples"], "examples": int(totals["examples"])}


class MrpcModule(PolarityModule):
    """The same classifier over pairs, with F1 because two thirds of them are paraphrases."""

    def __init__(self, journal: Journal, start: Start) -> None:
        super().__init__(journal, start)
        self.rates["f1"] = BinaryF1Score(ignore_index=IGNORED)


class Kgt5Module(WorkloadModule):
    def __init__(self, journal: Journal, start: Start) -> None:
        super().__init__(journal, start)
        self.scorer = LinkScorer(self.plan.prepared, self.plan.recipe.mrr)
        ranked = ["filtered_mrr", *(f"filtered_hits@{k}" for k in HITS)] if self.plan.recipe.mrr else []
        self.totals: Any = ModuleDict({name: ExactSum() for name in ["hits@1", *ranked, "loss", "tokens", "examples"]})

    def score(self, batch: Batch) -> Batch:
        return self.scorer(self.model, batch)

    def count(self, scores: Batch, real: torch.Tensor) -> None:
        values = {"hits@1": scores["hit"], "loss": scores["loss"], "tokens": scores["tokens"], "examples": real}
        if "rank" in scores:
            values |= {"filtered_mrr": 1 / scores["rank"]} | {f"filtered_hits@{k}": scores["rank"] <= k for k in HITS}
        for name, value in values.items():
            self.totals[name].update(value[real])

    def summarise(self) -> dict[str, float]:
        totals = _drain(self.totals)
        loss, tokens, examples = (totals.pop(name) for name in ("loss", "tokens", "examples"))
        rates = {name: total / examples for name, total in totals.items()}
        return rates | {"loss": loss / tokens, "examples": int(examples)}
