"""Sentence polarity: is a review positive?"""

from typing import Any

import torch
from torch.nn.functional import cross_entropy

from accelerate_impl.task import Scores, Task, mean


class PolarityTask(Task):
    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        return model(**batch).loss

    def scores(self, network: Any, batch: Any) -> Scores:
        labels = batch.pop("labels")
        logits = network(**batch).logits.float()
        return {
            "loss": cross_entropy(logits, labels, reduction="none"),
            "prediction": logits.argmax(-1),
            "label": labels,
        }

    def metrics(self, scores: Scores) -> dict[str, float]:
        return {"accuracy": mean(scores["prediction"] == scores["label"]), "loss": mean(scores["loss"])}
