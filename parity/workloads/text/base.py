"""A workload whose text is tokenised once, into the cache.

With a warm cache, planning it imports no framework. That is why its methods import what they need.
"""

from __future__ import annotations

import json
import os
import shutil
from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from parity.console import say, short
from parity.errors import UsageError
from parity.storage import cache_folder, cached, file_digest, text_digest
from parity.workloads.interface import SMALL_MODEL_BYTES, Prepared, Workload
from parity.workloads.text.corpus import INPUT_LIMIT, Corpus, Files
from parity.workloads.text.files import Reading, check_size
from parity.workloads.text.sources import fetch_model, tokenizer_files, weight_files

if TYPE_CHECKING:
    import torch

    from parity.workloads.text.tokens import Batch

# An upgrade of any of these may change the tokens, and must not be hidden by the cache.
_PACKAGES = ("transformers", "tokenizers", "datasets", "pyarrow", "torch", "numpy", "beautifulsoup4")
SMALL_BERT = "google/bert_uncased_L-2_H-128_A-2"


def _contents(paths: list[Path]) -> list[tuple[str, str]]:
    files = [file for path in paths for file in (sorted(path.iterdir()) if path.is_dir() else [path])]
    return [(file.name, file_digest(file)) for file in files if file.is_file()]


def _check_weights(folder: Path) -> None:
    from safetensors import SafetensorError, safe_open

    for path in weight_files(folder):
        try:
            if path.suffix == ".safetensors":
                safe_open(path, "numpy").keys()
        except SafetensorError as error:
            raise UsageError(f"the weights in {path} are damaged: {error}.") from None


def _facts(folder: Path) -> dict[str, Any]:
    try:
        facts: dict[str, Any] = json.loads((folder / "facts.json").read_text())
        if facts["digest"] == file_digest(folder / "tokens.safetensors"):
            return facts
    except (OSError, ValueError, KeyError):
        pass
    raise UsageError(f"the prepared data in {folder} is damaged. Delete that folder, and it will be made again.")


@dataclass
class TextWorkload(Workload):
    data: Path | None = None
    """A folder or file with the data. Default: the public source, fetched once."""
    encoding: str | None = None
    """That of the data's text files, such as shift_jis. Default: Unicode, or else cp1252."""
    model: str | None = None
    """A Hub name or a local folder to start from."""
    padding: Literal["max", "longest"] | None = None
    """Pad to the length limit, or to the longest example in the batch."""
    group_by_length: bool = False
    """Put examples of like length in the same batches, which then hold less padding."""

    auto_class: ClassVar[str]
    _free: ClassVar[tuple[str, ...]] = ("encoding",)
    _draws = False

    @abstractmethod
    def fetch(self) -> tuple[Path, str] | None:
        """The folder with the public data, and what to call it. None if the data is to be generated."""

    @abstractmethod
    def locate(self, path: Path) -> Files:
        """The files under a path."""

    @abstractmethod
    def read(self, files: Files, reading: Reading) -> Corpus: ...

    @abstractmethod
    def generate(self) -> Corpus: ...

    @abstractmethod
    def architecture(self, folder: Path | None, corpus: Corpus) -> tuple[Any, Any]:
        """The tokenizer and the configuration."""

    def tokenizer_folder(self) -> Path | None:
        """None for a generated one."""
        return fetch_model(self.model, weights=True) if self.model else None

    def corpus(self, files: Files | None) -> Corpus:
        reading = Reading(self.encoding)
        corpus = self.read(files, reading) if files else self.generate()
        if not corpus.train or not corpus.validation:
            raise UsageError("the data has too few rows: training and validation each need at least one.")
        corpus.notices[:0] = reading.notices
        return corpus

    @classmethod
    def _choose(cls, preset: dict[str, Any], named: dict[str, Any]) -> dict[str, Any]:
        model = named.get("model")
        if model is not None and not model.strip():
            raise UsageError("--model is empty.")
        if model and os.path.isdir(os.path.expanduser(model)):
            named = named | {"model": os.path.abspath(os.path.expanduser(model))}
        return {"padding": "longest"} | preset | named

    @classmethod
    def _fallback(cls, named: dict[str, Any]) -> str | None:
        return "offline"

    def _files(self) -> tuple[Files | None, str]:
        if self.data is None:
            public = self.fetch()
            if self.encoding and not public:
                raise UsageError("--encoding is for the files of --data.")
            return (self.locate(public[0]), public[1]) if public else (None, "generated from the seed")
        if not self.data.exists():
            raise UsageError(f"--data {short(self.data)} does not exist.")
        files = self.locate(self.data)
        first = next(iter(files.values()))[0]
        return files, short(first if first == self.data else first.parent)

    def _cache_key(self, files: Files, tokenizer: Path | None) -> str:
        for path in (path for paths in files.values() for path in paths):
            check_size(path)
        chosen = {
            name: value
            for name, value in self.recipe.own.items()
            if name not in ("data", "padding", "group_by_length", *self._free)
        }
        return text_digest(
            None if files.get("validation") else self.recipe.seed,
            chosen | {"model": bool(self.model), "encoding": self.encoding},
            {part: _contents(paths) for part, paths in files.items()},
            tokenizer and _contents(tokenizer_files(tokenizer)),
            [version(package) for package in _PACKAGES],
            os.environ.get("PARITY_ENVIRONMENT"),  # Under `parity upgrade`, each set of packages prepares its own.
            _contents(sorted(Path(__file__).parents[1].rglob("*.py"))),
        )

    def _survey(self) -> Prepared:
        (files, source), tokenizer = self._files(), self.tokenizer_folder()
        weights = tokenizer if self.model else None
        if weights:
            _check_weights(weights)
        folder = cache_folder("prepared") / f"{self.recipe.workload}-{self._cache_key(files or {}, tokenizer)}"
        with cached(folder) as scratch:
            if scratch:
                corpus = self.corpus(files)
                say(f"Tokenising {len(corpus.train) + len(corpus.validation):,} examples, once")
                from parity.workloads.text.tokenise import write_prepared

                write_prepared(scratch, corpus, lambda: self.architecture(tokenizer, corpus))
        facts = _facts(folder)
        return Prepared(
            source,
            self.model or "a tiny model, random weights",
            not weights or sum(file.stat().st_size for file in weight_files(weights)) < SMALL_MODEL_BYTES,
            facts["train"],
            min(facts["validation"], self.recipe.eval_limit or facts["validation"]),
            facts["digest"],
            facts["notices"],
            {"tokens": str(folder)} | ({"weights": str(weights)} if weights else {}),
        )

    @property
    def folder(self) -> Path:
        """Holds `tokens.safetensors`, `config.json` and `tokenizer/`."""
        return Path(self._prepared.places["tokens"])

    @cached_property
    def pad_id(self) -> int:
        return int(json.loads((self.folder / "facts.json").read_text())["pad_id"])

    def width(self, limit: int) -> int | None:
        return limit if self.padding == "max" else None

    def prepare(self) -> None:
        if not self.folder.is_dir():
            self._survey()

    def build_model(self) -> torch.nn.Module:
        import torch
        import transformers

        config, kind = transformers.AutoConfig.from_pretrained(self.folder), getattr(transformers, self.auto_class)
        if weights := self._prepared.places.get("weights"):
            return kind.from_pretrained(weights, config=config, dtype=torch.float32, ignore_mismatched_sizes=True)
        return kind.from_config(config, dtype=torch.float32)

    def examples(self) -> tuple[Any, Any]:
        from parity.workloads.text.tokens import Tokens

        sizes = self._prepared
        return Tokens(self.folder, "train", sizes.train), Tokens(self.folder, "validation", sizes.validation)

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        return model(**batch).loss

    def arrange(self, examples: Any, order: list[int]) -> list[int]:
        if not self.group_by_length:
            return order
        from parity.workloads.text.tokens import by_length

        return by_length(
            order, lambda index: len(examples[index]["input_ids"]), self.recipe.batch_size * self.recipe.ranks
        )

    def export(self, model: Any, folder: Path) -> None:
        """With its tokenizer, for `from_pretrained`."""
        model.save_pretrained(folder)
        shutil.copytree(self.folder / "tokenizer", folder, dirs_exist_ok=True)
        described = folder / "tokenizer_config.json"  # transformers 4 knows this class only by its older name.
        described.write_bytes(described.read_bytes().replace(b'"TokenizersBackend"', b'"PreTrainedTokenizerFast"'))


class Classifier(TextWorkload):
    """Gives each text, or pair of texts, one of two labels."""

    auto_class = "AutoModelForSequenceClassification"

    def architecture(self, folder: Path | None, corpus: Corpus) -> tuple[Any, Any]:
        from parity.workloads.text.tokenise import classifier

        return classifier(self.model, folder, corpus)

    def collate(self, examples: list[Any]) -> Batch:
        from parity.workloads.text.tokens import column, inputs

        batch = inputs(examples, self.pad_id, self.width(INPUT_LIMIT))
        return batch | {"labels": column(examples, "labels", 0, 1)[:, 0]}

    def scores(self, model: Any, batch: Batch) -> Batch:
        from torch.nn.functional import cross_entropy

        logits = model(**{name: value for name, value in batch.items() if name != "labels"}).logits.float()
        loss = cross_entropy(logits, batch["labels"], reduction="none")
        return {"loss": loss, "prediction": logits.argmax(-1), "label": batch["labels"]}

    def metrics(self, scores: Batch) -> dict[str, float]:
        return super().metrics({"accuracy": scores["prediction"].eq(scores["label"]), "loss": scores["loss"]})
