"""Tokenises a corpus into the folder that ranks read.

Each column is stored as one flat array and the offsets of its rows, so that ranks need neither a tokenizer nor Arrow.
"""

import json
import os
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow
import transformers
from safetensors.numpy import save_file

from parity.storage import file_digest
from parity.workloads.architectures import choose
from parity.workloads.readers import Corpus, Example
from parity.workloads.recipe import ANSWER_LIMIT, INPUT_LIMIT, Recipe


def _encode(tokenizer: Any, examples: list[Example]) -> pyarrow.Table:
    def encode(batch: dict[str, list[Any]]) -> dict[str, Any]:
        tokens = dict(tokenizer(batch["text"], batch.get("pair"), truncation=True, max_length=INPUT_LIMIT))
        del tokens["attention_mask"]  # It follows from the lengths.
        if "answer" not in batch:
            return tokens | {"labels": [[label] for label in batch["label"]]}
        return tokens | {"labels": tokenizer(batch["answer"], truncation=True, max_length=ANSWER_LIMIT)["input_ids"]}

    table = datasets.Dataset.from_list(examples)
    table = table.map(encode, batched=True, remove_columns=table.column_names, new_fingerprint="tokens")
    return table.with_format("arrow")[:]


def _ragged(name: str, rows: Any) -> dict[str, np.ndarray]:
    rows = pyarrow.chunked_array([rows] if isinstance(rows, pyarrow.Array) else rows).combine_chunks()
    return {
        name: rows.flatten().to_numpy().astype(np.int32),
        f"{name}.offsets": rows.offsets.to_numpy().astype(np.int64),
    }


def write_prepared(folder: Path, recipe: Recipe, corpus: Corpus, model: Path | None) -> None:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")  # The default; unset, each later fork prints a warning.
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    tokenizer, config = choose(recipe, model, corpus)
    tokenizer.save_pretrained(folder / "tokenizer")
    config.save_pretrained(folder)
    arrays: dict[str, np.ndarray] = {}
    for split, examples in (("train", corpus.train), ("validation", corpus.validation)):
        table = _encode(tokenizer, examples)
        for column in table.column_names:
            arrays |= _ragged(f"{split}/{column}", table[column])
    if corpus.entities:
        names = tokenizer(corpus.entities, truncation=True, max_length=ANSWER_LIMIT)["input_ids"]
        arrays |= _ragged("graph/entities", pyarrow.array(names)) | _ragged(
            "graph/answers", pyarrow.array(corpus.answers)
        )
    save_file(arrays, folder / "tokens.safetensors")
    facts = {
        "train": len(corpus.train),
        "validation": len(corpus.validation),
        "pad_id": tokenizer.pad_token_id,
        "digest": file_digest(folder / "tokens.safetensors"),
        "notices": corpus.notices,
    }
    (folder / "facts.json").write_text(json.dumps(facts))
