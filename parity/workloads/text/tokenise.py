"""Chooses a recipe's tokenizer and model configuration, and tokenises a corpus into the folder that ranks read.

Each column is stored as one flat array and the offsets of its rows, so that ranks need neither a tokenizer nor Arrow.
"""

import json
import os
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import transformers
from safetensors.numpy import save_file

from parity.errors import UsageError
from parity.storage import file_digest
from parity.workloads.text.corpus import ANSWER_LIMIT, INPUT_LIMIT, Corpus, Example
from parity.workloads.text.sources import fetch_model

_MAX_GENERATED_VOCABULARY = 8000
_AT_ONCE = 1000


def _texts(corpus: Corpus) -> list[str]:
    examples = (*corpus.train, *corpus.validation)
    texts = [value for example in examples for value in example.values() if isinstance(value, str)]
    return list(dict.fromkeys(texts + corpus.entities))


def _wrap(tokenizer: tokenizers.Tokenizer, **settings: Any) -> Any:
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", unk_token="<unk>", **settings
    )


def _word_tokenizer(corpus: Corpus, seq2seq: bool) -> Any:
    split = tokenizers.pre_tokenizers.Whitespace()
    counts = Counter(word for text in _texts(corpus) for word, _ in split.pre_tokenize_str(text))
    words = sorted(counts, key=lambda word: (-counts[word], word))[:_MAX_GENERATED_VOCABULARY]
    vocabulary = {word: index for index, word in enumerate(["<pad>", "</s>", "<unk>", "<s>", *words])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = split
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A </s>" if seq2seq else "<s> $A </s>",
        pair="<s> $A </s> $B:1 </s>:1",
        special_tokens=[("</s>", 1), ("<s>", 3)],
    )
    return _wrap(tokenizer, model_input_names=["input_ids", "attention_mask"] + ([] if seq2seq else ["token_type_ids"]))


def _cut_vocabulary(tokenizer: Any, corpus: Corpus) -> Any:
    """T5's tokenizer with only the pieces that the data uses. It splits the data as before, into smaller ids."""
    special = {tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id}
    assert special == {0, 1, 2}, "the special ids must survive the renumbering"
    used = special.union(*tokenizer(_texts(corpus))["input_ids"])
    layout = json.loads(tokenizer.backend_tokenizer.to_str())
    layout["model"]["vocab"] = [layout["model"]["vocab"][index] for index in sorted(used)]
    layout["added_tokens"] = [token for token in layout["added_tokens"] if token["id"] in special]
    return _wrap(tokenizers.Tokenizer.from_str(json.dumps(layout)), model_input_names=["input_ids", "attention_mask"])


def _small_t5(vocabulary: int, width: int) -> Any:
    return transformers.T5Config(
        vocab_size=vocabulary,
        d_model=width,
        d_kv=width // 4,
        d_ff=width * 4,
        num_layers=2,
        num_heads=4,
        decoder_start_token_id=0,  # A hand-built configuration has none, and the model cannot shift its labels.
    )


def _pretrained(name: str | None, folder: Path) -> tuple[Any, Any]:
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False), config
    except Exception as error:  # Each tokenizer's loader fails in its own way.
        raise UsageError(f"cannot load the model {name or folder}: {str(error).splitlines()[0]}") from None


def classifier(name: str | None, folder: Path | None, corpus: Corpus) -> tuple[Any, Any]:
    if folder is None:
        tokenizer = _word_tokenizer(corpus, seq2seq=False)
        return tokenizer, transformers.BertConfig(
            vocab_size=len(tokenizer),
            hidden_size=32,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=64,
            max_position_embeddings=128,
            initializer_range=0.1,
        )
    tokenizer, config = _pretrained(name, folder)
    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING or config.is_encoder_decoder:
        raise UsageError(f"--model {name} is a {config.model_type}; this workload needs one such as BERT.")
    if config.num_labels != 2:
        corpus.notices.append(f"{name} has a head for {config.num_labels} labels; a new one for 2 replaces it.")
    config.num_labels, config.problem_type = 2, "single_label_classification"
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if tokenizer.pad_token is None:
        raise UsageError(f"--model {name} has no token to pad with.")
    config.pad_token_id = tokenizer.pad_token_id
    return tokenizer, config


def seq2seq(name: str | None, size: str | None, folder: Path | None, corpus: Corpus) -> tuple[Any, Any]:
    if folder is None:
        tokenizer = _word_tokenizer(corpus, seq2seq=True)
        return tokenizer, _small_t5(len(tokenizer), 32)
    tokenizer, config = _pretrained(name, folder)
    if type(config) not in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        raise UsageError(f"--model {name} is a {config.model_type}; this workload needs an encoder-decoder such as T5.")
    if name:
        return tokenizer, config
    if size:
        return tokenizer, transformers.AutoConfig.from_pretrained(fetch_model(f"google-t5/t5-{size}", weights=False))
    tokenizer = _cut_vocabulary(tokenizer, corpus)
    return tokenizer, _small_t5(len(tokenizer), 64)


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
