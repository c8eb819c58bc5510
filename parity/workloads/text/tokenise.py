"""Tokenises a corpus into the folder that ranks read.

Each column is stored as one flat array and the offsets of its rows, so that ranks need neither a tokenizer nor Arrow.
"""

import json
import os
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from safetensors.numpy import save_file

from parity.storage import file_digest
from parity.workloads.text.corpus import ANSWER_LIMIT, INPUT_LIMIT, Corpus, Example

_AT_ONCE = 1000


class _Column:
    def __init__(self) -> None:
        self.values, self.offsets = array("i"), array("q", [0])

    def extend(self, rows: Iterable[list[int]]) -> None:
        for row in rows:
            self.values.extend(row)
            self.offsets.append(len(self.values))


def _encode(tokenizer: Any, examples: list[Example]) -> dict[str, list[list[int]]]:
    batch = {name: [example[name] for example in examples] for name in examples[0]}
    tokens = dict(tokenizer(batch["text"], batch.get("pair"), truncation=True, max_length=INPUT_LIMIT))
    del tokens["attention_mask"]  # It follows from the lengths.
    if "answer" not in batch:
        return tokens | {"labels": [[label] for label in batch["label"]]}
    return tokens | {"labels": tokenizer(batch["answer"], truncation=True, max_length=ANSWER_LIMIT)["input_ids"]}


def write_prepared(folder: Path, corpus: Corpus, architecture: Callable[[], tuple[Any, Any]]) -> None:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")  # The default; unset, each later fork prints a warning.
    transformers.logging.set_verbosity_error()
    tokenizer, config = architecture()
    tokenizer.save_pretrained(folder / "tokenizer")
    config.save_pretrained(folder)
    sizes = {"train": len(corpus.train), "validation": len(corpus.validation)}
    columns: dict[str, _Column] = defaultdict(_Column)
    for split, examples in (("train", corpus.train), ("validation", corpus.validation)):
        while examples:  # The text is let go as its tokens come.
            for name, rows in _encode(tokenizer, examples[:_AT_ONCE]).items():
                columns[f"{split}/{name}"].extend(rows)
            del examples[:_AT_ONCE]
    if corpus.entities:
        columns["graph/entities"].extend(tokenizer(corpus.entities, truncation=True, max_length=ANSWER_LIMIT).input_ids)
        columns["graph/answers"].extend(corpus.answers)
    arrays = {name: np.asarray(column.values) for name, column in columns.items()}
    offsets = {f"{name}.offsets": np.asarray(column.offsets) for name, column in columns.items()}
    save_file(arrays | offsets, folder / "tokens.safetensors")
    facts = {"pad_id": tokenizer.pad_token_id, "digest": file_digest(folder / "tokens.safetensors")}
    (folder / "facts.json").write_text(json.dumps(facts | sizes | {"notices": corpus.notices}))
