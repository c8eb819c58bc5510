"""Prepared tokens as a torch data set, and the padding of a batch."""

import random
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch.utils.data import Dataset

_BATCHES_IN_A_POOL = 50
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


def load_columns(folder: Path, part: str) -> dict[str, Ragged]:
    with safe_open(folder / "tokens.safetensors", "numpy") as file:
        names = [name for name in sorted(file.keys()) if name.startswith(part) and not name.endswith(".offsets")]
        return {name.split("/")[1]: Ragged(file.get_tensor(name), file.get_tensor(f"{name}.offsets")) for name in names}


def by_length(order: list[int], length: Callable[[int], int], size: int) -> list[int]:
    """Sorts pools of the order into batches of `size`, which come in an order of their own. A short one stays last."""
    result: list[int] = []
    for start in range(0, len(order), _BATCHES_IN_A_POOL * size):
        pool = order[start : start + _BATCHES_IN_A_POOL * size]
        whole = len(pool) - len(pool) % size
        ranked = sorted(pool[:whole], key=length)
        batches = [ranked[first : first + size] for first in range(0, whole, size)]
        random.Random(str(pool)).shuffle(batches)
        result += [index for batch in batches for index in batch] + pool[whole:]
    return result


def pad(rows: Iterable[np.ndarray], value: int, width: int | None = None) -> torch.Tensor:
    rows = list(rows)
    padded = np.full((len(rows), width or max(map(len, rows))), value, dtype=np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    # A copy in torch's own memory: its kernels may round differently on arrays that are aligned otherwise.
    return torch.tensor(padded)


Tokenised = dict[str, np.ndarray]


class Tokens(Dataset[Tokenised]):
    def __init__(self, folder: Path, split: str, size: int) -> None:
        self.columns, self.size, self.numbered = load_columns(folder, split), size, split == "validation"

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Tokenised:
        number = {"query": np.array([index])} if self.numbered else {}
        return {name: column[index] for name, column in self.columns.items()} | number


def column(examples: list[Tokenised], name: str, value: int, width: int | None) -> torch.Tensor:
    return pad((example[name] for example in examples), value, width)


def inputs(examples: list[Tokenised], pad_id: int, width: int | None) -> Batch:
    batch = {"input_ids": column(examples, "input_ids", pad_id, width)}
    lengths = torch.tensor([len(example["input_ids"]) for example in examples])
    batch["attention_mask"] = (torch.arange(batch["input_ids"].shape[1]) < lengths[:, None]).long()
    if "token_type_ids" in examples[0]:
        batch["token_type_ids"] = column(examples, "token_type_ids", 0, width)
    return batch
