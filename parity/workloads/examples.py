"""Prepared examples as a torch data set, the padding of a batch, and each epoch's order."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch.utils.data import Dataset

from parity.workloads.prepare import Prepared
from parity.workloads.recipe import ANSWER_LIMIT, INPUT_LIMIT, Recipe

IGNORED = -100
"""The label that the loss leaves out."""

Batch = dict[str, torch.Tensor]


class Ragged:
    """Rows of different lengths."""

    def __init__(self, values: np.ndarray, offsets: np.ndarray) -> None:
        self.values, self.offsets = values, offsets

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index + 1]]


def load_columns(prepared: Prepared, part: str) -> dict[str, Ragged]:
    with safe_open(Path(prepared.folder, "tokens.safetensors"), "numpy") as file:
        names = [name for name in sorted(file.keys()) if name.startswith(part) and not name.endswith(".offsets")]
        return {name.split("/")[1]: Ragged(file.get_tensor(name), file.get_tensor(f"{name}.offsets")) for name in names}


def pad(rows: Iterable[np.ndarray], value: int, width: int | None = None) -> torch.Tensor:
    rows = list(rows)
    padded = np.full((len(rows), width or max(map(len, rows))), value, dtype=np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    # A copy in torch's own memory: its kernels may round differently on arrays that are aligned otherwise.
    return torch.tensor(padded)


class Examples(Dataset[dict[str, np.ndarray]]):
    def __init__(self, recipe: Recipe, prepared: Prepared, split: str) -> None:
        self.columns = load_columns(prepared, split)
        self.size = prepared.train if split == "train" else prepared.validation
        self.pad_id, self.fixed = prepared.pad_id, recipe.padding == "max"
        self.seq2seq = recipe.workload == "kgt5"
        self.numbered = self.seq2seq and split == "validation"

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return {name: column[index] for name, column in self.columns.items()} | {"query": np.array([index])}

    def collate(self, examples: list[dict[str, np.ndarray]]) -> Batch:
        def column(name: str, value: int, limit: int) -> torch.Tensor:
            return pad((example[name] for example in examples), value, limit if self.fixed else None)

        batch = {"input_ids": column("input_ids", self.pad_id, INPUT_LIMIT)}
        lengths = torch.tensor([len(example["input_ids"]) for example in examples])
        batch["attention_mask"] = (torch.arange(batch["input_ids"].shape[1]) < lengths[:, None]).long()
        if "token_type_ids" in self.columns:
            batch["token_type_ids"] = column("token_type_ids", 0, INPUT_LIMIT)
        batch["labels"] = column("labels", IGNORED, ANSWER_LIMIT) if self.seq2seq else column("labels", 0, 1)[:, 0]
        if self.numbered:
            batch["query"] = column("query", 0, 1)[:, 0]
        return batch


def epoch_order(recipe: Recipe, size: int, epoch: int) -> list[int]:
    """The order of the whole training set in an epoch, before it is dealt to ranks."""
    if not recipe.shuffle:
        return list(range(size))
    return torch.randperm(size, generator=torch.Generator().manual_seed(recipe.seed + epoch)).tolist()
