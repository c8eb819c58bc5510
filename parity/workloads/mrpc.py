"""Are two sentences paraphrases? From GLUE's files, Microsoft's original release, or a table with the Hub's columns."""

from pathlib import Path
from typing import Any

from parity.errors import UsageError
from parity.workloads.text.base import SMALL_BERT, Classifier
from parity.workloads.text.corpus import Corpus, Example, Files, generated_texts, hold_out
from parity.workloads.text.files import Reading
from parity.workloads.text.sources import fetch_table
from parity.workloads.text.tables import Row, find_file, find_splits, is_saved_dataset, nearby, read_table

_COLUMNS = {"sentence1": ["#1 String", "text1"], "sentence2": ["#2 String", "text2"], "label": ["Quality", "labels"]}
_IDS = {"id1": ["#1 ID"], "id2": ["#2 ID"]}
_LABELS = {"equivalent": 1, "not_equivalent": 0}
_COMMON: dict[str, Any] = {
    "seed": 42,
    "batch_size": 16,
    "optimizer": "adamw",
    "warmup_steps": lambda ranks: 100 // ranks,
}


def _example(row: Row, reading: Reading) -> Example:
    return {"text": row.text("sentence1"), "pair": row.text("sentence2"), "label": row.label(_LABELS, reading)}


class Mrpc(Classifier):
    presets = {
        "quick": _COMMON | {"model": SMALL_BERT, "epochs": 1, "learning_rate": 3e-4},
        "full": _COMMON
        | {"model": "google-bert/bert-base-cased", "epochs": 3, "learning_rate": 2e-5, "padding": "max"},
        "offline": _COMMON | {"epochs": 2, "learning_rate": 5e-3, "batch_size": 8, "warmup_steps": 2, "threads": 1},
    }

    def decay(self, done: int, total: int) -> float:
        return max(0.0, (total - done) / total)

    def metrics(self, scores: dict[str, Any]) -> dict[str, float]:
        predicted, actual, common = scores["prediction"].double(), scores["label"].double(), super().metrics(scores)
        f1 = 2 * predicted.dot(actual) / (predicted + actual).sum().clamp(min=1)
        return {"accuracy": common["accuracy"], "f1": float(f1), "loss": common["loss"]}

    def fetch(self) -> tuple[Path, str] | None:
        if self.recipe.preset == "offline":
            return None
        return fetch_table("nyu-mll/glue", "mrpc/", ("train", "validation"))

    def generate(self) -> Corpus:
        return generated_texts(self.recipe.seed, pairs=True)

    def locate(self, path: Path) -> Files:
        if path.is_file() or is_saved_dataset(path):
            beside = find_splits(path.parent) if path.stem.lower() == "train" else {}
            return {"train": [path], "validation": beside.get("validation", [])}
        for folder in nearby(path, "mrpc", "data"):
            if "train" in (splits := find_splits(folder)):
                if "validation" not in splits:
                    raise UsageError(
                        f"{folder} has no dev or validation file. Add one, or give --data {splits['train'][0]} "
                        "to hold out a tenth of it."
                    )
                return {"train": splits["train"], "validation": splits["validation"]}
            original, ids = find_file(folder, "msr_paraphrase_train.txt"), find_file(folder, "dev_ids.tsv")
            if original and ids:
                return {"train": [original], "validation ids": [ids]}
        raise UsageError(
            f"{path} has no MRPC data. Expected train and dev (or validation) as TSV, CSV, JSONL or Parquet."
        )

    def read(self, files: Files, reading: Reading) -> Corpus:
        if "validation ids" in files:
            held = {
                (row.text("id1"), row.text("id2"))
                for row in read_table(reading, files["validation ids"][0], _IDS, headless=True)
            }
            corpus = Corpus([], [])
            for row in read_table(reading, files["train"][0], _COLUMNS | _IDS):
                split = corpus.validation if (row.text("id1"), row.text("id2")) in held else corpus.train
                split.append(_example(row, reading))
            return corpus
        train, validation = (
            [_example(row, reading) for path in files[split] for row in read_table(reading, path, _COLUMNS)]
            for split in ("train", "validation")
        )
        if validation:
            return Corpus(train, validation)
        corpus = hold_out(train, self.recipe.seed)
        corpus.notices.append(
            f"No validation file: {len(corpus.validation):,} of the {len(train):,} pairs are held out."
        )
        return corpus
