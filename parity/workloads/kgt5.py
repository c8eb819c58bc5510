"""Link prediction as text to text, after KGT5."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from parity.errors import UsageError
from parity.workloads.interface import Prepared
from parity.workloads.text import graphs
from parity.workloads.text.base import TextWorkload
from parity.workloads.text.corpus import ANSWER_LIMIT, INPUT_LIMIT, Corpus, Files, generated_graph
from parity.workloads.text.files import Reading
from parity.workloads.text.sources import fetch_codex, fetch_model

if TYPE_CHECKING:
    import torch

    from parity.workloads.text.links import LinkScorer
    from parity.workloads.text.tokens import Batch

HITS = (1, 3, 10)
_COMMON: dict[str, Any] = {"seed": 42, "batch_size": 64, "optimizer": "adam"}
_ORIGINAL = {"dataset": "codex-m", "model_size": "small", "optimizer": "adafactor", "num_workers": 3}


@dataclass
class Kgt5(TextWorkload):
    dataset: str | None = None
    """codex-s, codex-m, codex-l, or the name of a folder under data/."""
    model_size: Literal["small", "base", "large", "3b", "11b"] | None = None
    """Train a T5 of this size from random weights."""
    mrr: bool = False
    """Also rank every entity, for filtered MRR and hits@1/3/10."""

    presets = {
        "quick": _COMMON | {"dataset": "codex-s", "epochs": 1, "learning_rate": 3e-3},
        "full": _COMMON | _ORIGINAL | {"epochs": 5, "learning_rate": None},
        "offline": _COMMON | {"epochs": 2, "learning_rate": 5e-3, "batch_size": 8, "threads": 1},
    }
    auto_class = "AutoModelForSeq2SeqLM"
    _free = ("encoding", "dataset", "mrr")
    _saving = {"save_steps": 5000, "loss_steps": 500}

    @classmethod
    def _choose(cls, preset: dict[str, Any], named: dict[str, Any]) -> dict[str, Any]:
        if "model" in named and "model_size" in named:
            raise UsageError("--model and --model-size both choose the model; give one.")
        preset = preset | ({"learning_rate": None} if named.get("optimizer") == "adafactor" else {})
        return super()._choose(preset | ({"model_size": None} if "model" in named else {}), named)

    @classmethod
    def _fallback(cls, named: dict[str, Any]) -> str | None:
        return None if named.keys() & {"dataset", "model_size"} else "offline"

    def _survey(self) -> Prepared:
        prepared = super()._survey()
        chosen = self.dataset and self.dataset != self.presets[self.recipe.preset].get("dataset")
        if self.data and self.dataset and chosen and Path(prepared.source).name.lower() != self.dataset.lower():
            prepared.notices.append(f"--data holds a graph itself, so --dataset {self.dataset} chose nothing.")
        if self.model_size:
            return replace(prepared, model=f"T5-{self.model_size}, random weights", small=False)
        return prepared

    def fetch(self) -> tuple[Path, str] | None:
        if self.dataset is None:
            return None
        if (local := Path("data", self.dataset)).is_dir():
            return local.absolute(), str(local)
        return fetch_codex(self.dataset), f"{self.dataset} from tsafavi/codex"

    def locate(self, path: Path) -> Files:
        return graphs.locate(path, self.dataset)

    def read(self, files: Files, reading: Reading) -> Corpus:
        return graphs.read(files, reading)

    def generate(self) -> Corpus:
        return generated_graph(self.recipe.seed)

    def tokenizer_folder(self) -> Path | None:
        if not self.model and (self.model_size or self.recipe.preset != "offline"):
            return fetch_model("google-t5/t5-small", weights=False)
        return super().tokenizer_folder()

    def architecture(self, folder: Path | None, corpus: Corpus) -> tuple[Any, Any]:
        from parity.workloads.text.tokenise import seq2seq

        return seq2seq(self.model, self.model_size, folder, corpus)

    def collate(self, examples: list[Any]) -> Batch:
        from parity.workloads.text.tokens import IGNORED, column, inputs

        batch = inputs(examples, self.pad_id, self.width(INPUT_LIMIT))
        batch["labels"] = column(examples, "labels", IGNORED, self.width(ANSWER_LIMIT))
        return batch | ({"query": column(examples, "query", 0, 1)[:, 0]} if "query" in examples[0] else {})

    def build_optimizer(self, model: Any) -> torch.optim.Optimizer:
        import torch

        if self.recipe.optimizer != "adam":
            return super().build_optimizer(model)
        assert self.recipe.learning_rate
        fused = self.recipe.fused or None
        return torch.optim.AdamW(model.parameters(), self.recipe.learning_rate, eps=1e-6, weight_decay=0, fused=fused)

    @cached_property
    def scorer(self) -> LinkScorer:
        from parity.workloads.text.links import LinkScorer

        return LinkScorer(self.folder, self.mrr)

    def scores(self, model: Any, batch: Batch) -> Batch:
        return self.scorer(model, batch)

    def metrics(self, scores: Batch) -> dict[str, float]:
        rates = {"hits@1": scores["hit"]}
        if self.mrr:
            rates["filtered_mrr"] = scores["rank"].reciprocal()
            rates |= {f"filtered_hits@{k}": scores["rank"].le(k) for k in HITS}
        return super().metrics(rates) | {"loss": float(scores["loss"].double().sum() / scores["tokens"].sum())}
