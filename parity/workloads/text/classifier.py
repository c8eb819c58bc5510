"""A workload that gives each text, or pair of texts, one of two labels."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from parity.workloads.text.base import TextWorkload
from parity.workloads.text.corpus import INPUT_LIMIT, Corpus

if TYPE_CHECKING:
    from parity.workloads.text.tokens import Batch

SMALL_BERT = "google/bert_uncased_L-2_H-128_A-2"


class Classifier(TextWorkload):
    auto_class = "AutoModelForSequenceClassification"

    def architecture(self, folder: Path | None, corpus: Corpus) -> tuple[Any, Any]:
        from parity.workloads.text.architectures import classifier

        return classifier(self.model, folder, corpus)

    def collate(self, examples: list[Any]) -> Batch:
        from parity.workloads.text.tokens import column, inputs

        return inputs(examples, self.pad_id, self.width(INPUT_LIMIT)) | {
            "labels": column(examples, "labels", 0, 1)[:, 0]
        }

    def scores(self, model: Any, batch: Batch) -> Batch:
        from torch.nn.functional import cross_entropy

        logits = model(**{name: value for name, value in batch.items() if name != "labels"}).logits.float()
        loss = cross_entropy(logits, batch["labels"], reduction="none")
        return {"loss": loss, "prediction": logits.argmax(-1), "label": batch["labels"]}

    def metrics(self, scores: Batch) -> dict[str, float]:
        return super().metrics({"accuracy": scores["prediction"].eq(scores["label"]), "loss": scores["loss"]})
