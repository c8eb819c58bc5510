"""MRPC: are two sentences paraphrases?"""

from typing import Any

import torch
from torch.nn.functional import cross_entropy

from accelerate_impl.task import Scores, Task, mean


class MrpcTask(Task):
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
        predicted, actual = scores["prediction"] == 1, scores["label"] == 1
        f1 = 2 * int((predicted & actual).sum()) / max(1, int(predicted.sum() + actual.sum()))
        return {"accuracy": mean(predicted == actual), "f1": f1, "loss": mean(scores["loss"])}
