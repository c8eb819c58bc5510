"""Each workload's validation pass and metrics."""

from typing import Any

import torch
from accelerate import Accelerator

from parity.training.journal import Journal
from parity.workloads.examples import Batch
from parity.workloads.scoring import HITS, LinkScorer, classify


def _mean(values: torch.Tensor) -> float:
    return float(values.double().mean())


def polarity_metrics(scores: Batch) -> dict[str, float]:
    return {"accuracy": _mean(scores["prediction"] == scores["label"]), "loss": _mean(scores["loss"])}


def mrpc_metrics(scores: Batch) -> dict[str, float]:
    predicted, actual = scores["prediction"] == 1, scores["label"] == 1
    f1 = 2 * int((predicted & actual).sum()) / max(1, int(predicted.sum() + actual.sum()))
    return {"accuracy": _mean(predicted == actual), "f1": f1, "loss": _mean(scores["loss"])}


def kgt5_metrics(scores: Batch) -> dict[str, float]:
    metrics = {"hits@1": _mean(scores["hit"])}
    if "rank" in scores:
        metrics["filtered_mrr"] = _mean(1 / scores["rank"])
        metrics |= {f"filtered_hits@{k}": _mean(scores["rank"] <= k) for k in HITS}
    return metrics | {"loss": float(scores["loss"].double().sum()) / int(scores["tokens"].sum())}


METRICS = {"mrpc": mrpc_metrics, "polarity": polarity_metrics, "kgt5": kgt5_metrics}


@torch.no_grad()
def evaluate(accelerator: Accelerator, model: Any, loader: Any, journal: Journal) -> tuple[dict[str, float], list[int]]:
    """The metrics, and each example's prediction. `model` is the one inside the DDP wrapper."""
    recipe = journal.plan.recipe
    score = LinkScorer(journal.plan.prepared, recipe.mrr) if recipe.workload == "kgt5" else classify
    model.eval()
    gathered = []
    for batch in loader:
        with accelerator.autocast():  # `prepare` wraps only `forward`, and decoding calls the encoder directly.
            scores = score(model, batch)
        gathered.append(accelerator.gather_for_metrics(scores))  # Drops the examples that only fill the last batches.
        journal.alive()
    model.train()
    scores = {name: torch.cat([part[name] for part in gathered]) for name in gathered[0]}
    predictions = scores["prediction"].tolist()
    return METRICS[recipe.workload](scores) | {"examples": len(predictions)}, predictions
