"""A workload's examples, each with random streams of its own, and each epoch's order."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.data import Dataset

from parity.errors import UsageError
from parity.workloads.interface import Workload
from parity.workloads.recipe import Recipe


def _seed(*keys: object) -> None:
    seed = xxhash.xxh3_64_intdigest(repr(keys).encode())
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)


@contextmanager
def _apart() -> Iterator[None]:
    """Whatever is drawn inside leaves no mark on the streams that the model uses."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


class Drawn(NamedTuple):
    example: Any
    number: int


class Examples(Dataset[Drawn]):
    """What an example draws depends on the seed, the epoch and its index, and not on who reads it, or when.

    Otherwise a loader that fetches ahead, as Accelerate's does, would take the numbers that dropout was to get.
    """

    def __init__(self, workload: Workload, split: str, source: Any, limit: int | None = None) -> None:
        self.workload, self.split, self.source, self.epoch = workload, split, source, 0
        self.size = min(len(source), limit or len(source))

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Drawn:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Drawn]:
        if not self.workload._draws:
            return [Drawn(self.source[index], index) for index in indices]
        drawn = []
        with _apart():
            for index in map(int, indices):
                _seed(self.workload.recipe.seed, self.split, self.epoch, index)
                drawn.append(Drawn(self.source[index], index))
        return drawn

    def arranged(self, order: list[int]) -> list[int]:
        """A shuffled order, with any grouping that the workload asks for."""
        return self.workload.arrange(self.source, order)

    def collate(self, drawn: list[Drawn]) -> Any:
        examples = [each.example for each in drawn]
        if not self.workload._draws:
            return self.workload.collate(examples)
        with _apart():
            _seed(self.workload.recipe.seed, self.split, self.epoch, [each.number for each in drawn])
            return self.workload.collate(examples)


def load_examples(workload: Workload) -> tuple[Examples, Examples]:
    """The same on every rank."""
    with _apart():
        _seed(workload.recipe.seed)
        both = workload.examples()
    if not (isinstance(both, tuple | list) and len(both) == 2 and all(hasattr(each, "__len__") for each in both)):
        raise UsageError("examples must return two data sets, for training and validation, each with a length.")
    train, validation = both
    return Examples(workload, "train", train), Examples(workload, "validation", validation, workload.recipe.eval_limit)


def epoch_order(recipe: Recipe, examples: Examples) -> list[int]:
    """The order of the whole training set in an epoch, before it is dealt to ranks."""
    if not recipe.shuffle:
        return examples.arranged(list(range(len(examples))))
    generator = torch.Generator().manual_seed(recipe.seed + examples.epoch)
    return examples.arranged(torch.randperm(len(examples), generator=generator).tolist())


def on_device(batch: Any, device: torch.device) -> Any:
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, dict):
        return {name: on_device(value, device) for name, value in batch.items()}
    if isinstance(batch, tuple | list):
        return getattr(batch, "_make", type(batch))(on_device(value, device) for value in batch)
    return batch
