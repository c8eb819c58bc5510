"""Labelled sentences: Pang and Lee's two files, or any table with the Hub's columns."""

import re
from pathlib import Path

from parity.errors import UsageError
from parity.workloads.files.splits import find_file, find_splits, is_saved_dataset, nearby
from parity.workloads.files.tables import read_table
from parity.workloads.files.text import read_lines
from parity.workloads.readers import Corpus, Example, Files, hold_out

_COLUMNS = {"text": ["sentence", "review"], "label": ["labels", "sentiment"]}
_LABELS = {"pos": 1, "positive": 1, "neg": 0, "negative": 0}


def clean(text: str) -> str:
    text = re.sub(r"[^A-Za-z0-9(),!?'`]", " ", text)
    text = re.sub(r"('s|'ve|n't|'re|'d|'ll)", r" \1", text)
    text = re.sub(r"([,!()?])", r" \1 ", text)
    return " ".join(text.split()).lower()


def locate(path: Path, dataset: str | None) -> Files:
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


def read(files: Files, seed: int) -> Corpus:
    if "tables" in files:
        rows = [
            (row.text("text"), row.label(_LABELS)) for path in files["tables"] for row in read_table(path, _COLUMNS)
        ]
        # Positive rows first, as in the native files, so that the split does not depend on the format.
        rows.sort(key=lambda row: -row[1])
    else:
        labels = {"positive": 1, "negative": 0}
        rows = [(line, label) for part, label in labels.items() for _, line in read_lines(files[part][0])]
    examples: list[Example] = [{"text": clean(text), "label": label} for text, label in rows]
    corpus = hold_out(examples, seed)
    if blank := sum(not example["text"] for example in examples):
        corpus.notices.append(
            f"{blank:,} sentences are empty after cleaning, which keeps only ASCII. They still count."
        )
    return corpus
