"""Sentence pairs: GLUE's files, Microsoft's original release, or any table with the Hub's columns."""

from pathlib import Path

from parity.errors import UsageError
from parity.workloads.files.splits import find_file, find_splits, is_saved_dataset, nearby
from parity.workloads.files.tables import Row, read_table
from parity.workloads.readers import Corpus, Example, Files, hold_out

_COLUMNS = {"sentence1": ["#1 String", "text1"], "sentence2": ["#2 String", "text2"], "label": ["Quality", "labels"]}
_IDS = {"id1": ["#1 ID"], "id2": ["#2 ID"]}
_LABELS = {"equivalent": 1, "not_equivalent": 0}


def locate(path: Path, dataset: str | None) -> Files:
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
        if (original := find_file(folder, "msr_paraphrase_train.txt")) and (ids := find_file(folder, "dev_ids.tsv")):
            return {"train": [original], "validation ids": [ids]}
    raise UsageError(f"{path} has no MRPC data. Expected train and dev (or validation) as TSV, CSV, JSONL or Parquet.")


def _example(row: Row) -> Example:
    return {"text": row.text("sentence1"), "pair": row.text("sentence2"), "label": row.label(_LABELS)}


def read(files: Files, seed: int) -> Corpus:
    if "validation ids" in files:
        held = {
            (row.text("id1"), row.text("id2")) for row in read_table(files["validation ids"][0], _IDS, headless=True)
        }
        corpus = Corpus([], [])
        for row in read_table(files["train"][0], _COLUMNS | _IDS):
            (corpus.validation if (row.text("id1"), row.text("id2")) in held else corpus.train).append(_example(row))
        return corpus
    train, validation = (
        [_example(row) for path in files[split] for row in read_table(path, _COLUMNS)]
        for split in ("train", "validation")
    )
    if validation:
        return Corpus(train, validation)
    corpus = hold_out(train, seed)
    corpus.notices.append(f"No validation file: {len(corpus.validation):,} of the {len(train):,} pairs are held out.")
    return corpus
