"""Is a review positive? From Pang and Lee's two files, or a table with the Hub's columns."""

import re
from pathlib import Path
from typing import Any

from parity.console import plural
from parity.errors import UsageError
from parity.workloads.text.base import SMALL_BERT, Classifier
from parity.workloads.text.corpus import Corpus, Example, Files, generated_texts, hold_out
from parity.workloads.text.files import Reading
from parity.workloads.text.sources import fetch_table
from parity.workloads.text.tables import find_file, find_splits, is_saved_dataset, nearby, read_table

_COLUMNS = {"text": ["sentence", "review"], "label": ["labels", "sentiment"]}
_LABELS = {"pos": 1, "positive": 1, "neg": 0, "negative": 0}
_COMMON: dict[str, Any] = {"seed": 1234, "batch_size": 64, "optimizer": "adam", "shuffle": False}
_FEW = 100
"""A file with this many times fewer lines than the other is taken for a failed download."""


def clean(text: str) -> str:
    text = re.sub(r"[\u2019\u02bc]|(?<=\w)[\u2018\xb4](?=\w)", "'", text)  # As editors and keyboards write it.
    text = re.sub(r"[^A-Za-z0-9(),!?'`]", " ", text)
    text = re.sub(r"('s|'ve|n't|'re|'d|'ll)", r" \1", text)
    text = re.sub(r"([,!()?])", r" \1 ", text)
    return " ".join(text.split()).lower()


class Polarity(Classifier):
    presets = {
        "quick": _COMMON | {"model": SMALL_BERT, "epochs": 1, "learning_rate": lambda ranks: 2e-4 * ranks},
        "full": _COMMON
        | {"model": "google-bert/bert-base-uncased", "epochs": 10, "learning_rate": lambda ranks: 2e-5 * ranks},
        "offline": _COMMON | {"epochs": 2, "learning_rate": 3e-3, "batch_size": 8, "threads": 1},
    }
    best = ("accuracy",)

    def fetch(self) -> tuple[Path, str] | None:
        if self.recipe.preset == "offline":
            return None
        return fetch_table("cornell-movie-review-data/rotten_tomatoes", "", ("train", "validation", "test"))

    def generate(self) -> Corpus:
        return generated_texts(self.recipe.seed, pairs=False)

    def locate(self, path: Path) -> Files:
        if path.is_file() and path.suffix.lower() in (".pos", ".neg"):
            path = path.parent
        if path.is_file() or is_saved_dataset(path):
            return {"tables": [path]}
        for folder in nearby(path, "rt-polarity", "rt-polaritydata", "rotten_tomatoes", "plain_text", "data"):
            positive, negative = (find_file(folder, f"rt-polarity.{end}") for end in ("pos", "neg"))
            if positive and negative:
                return {"positive": [positive], "negative": [negative]}
            if positive or negative:
                raise UsageError(f"{folder} lacks rt-polarity.{'neg' if positive else 'pos'}.")
            if splits := find_splits(folder):
                return {"tables": [file for files in splits.values() for file in files]}
        raise UsageError(
            f"{path} has no polarity data. Expected rt-polarity.pos and rt-polarity.neg, or train as TSV, CSV, JSONL "
            "or Parquet. For a table of another name, give --data the file itself."
        )

    def read(self, files: Files, reading: Reading) -> Corpus:
        examples: list[Example]
        if "tables" in files:
            rows = (row for path in files["tables"] for row in read_table(reading, path, _COLUMNS))
            examples = [{"text": clean(row.text("text")), "label": row.label(_LABELS, reading)} for row in rows]
            # Positive rows first, as in the native files, so that the split does not depend on the format.
            examples.sort(key=lambda example: -example["label"])
        else:
            paths = {1: files["positive"][0], 0: files["negative"][0]}
            lines = {label: [clean(line) for _, line in reading.lines(path)] for label, path in paths.items()}
            for label, own in lines.items():
                if len(own) * _FEW < len(lines[1 - label]):
                    raise UsageError(
                        f"{paths[label]} has {plural(len(own), 'line')}, and {paths[1 - label].name} has "
                        f"{len(lines[1 - label]):,}. Download it again or, if that is right, give both as one table."
                    )
            examples = [{"text": text, "label": label} for label, own in lines.items() for text in own]
        corpus = hold_out(examples, self.recipe.seed)
        if blank := sum(not example["text"] for example in examples):
            corpus.notices.append(
                f"{blank:,} sentences are empty after cleaning, which keeps only ASCII. They still count."
            )
        return corpus
