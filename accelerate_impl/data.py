"""Loaders for `accelerator.prepare`, which deals their batches to the ranks."""

from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader, Sampler

from parity.workloads.examples import Examples, epoch_order
from parity.workloads.recipe import Recipe


class EpochOrder(Sampler[int]):
    """The whole data set's order. A DistributedSampler would be sharded a second time by `prepare`."""

    def __init__(self, recipe: Recipe, examples: Examples) -> None:
        self.recipe, self.examples = recipe, examples

    def set_epoch(self, epoch: int) -> None:
        self.examples.epoch = epoch

    def __len__(self) -> int:
        return len(self.examples)

    def __iter__(self) -> Iterator[int]:
        return iter(epoch_order(self.recipe, self.examples))


def make_loader(recipe: Recipe, examples: Examples, order: EpochOrder | None = None) -> DataLoader:
    return DataLoader(
        examples,
        recipe.batch_size,
        sampler=order,
        collate_fn=examples.collate,
        num_workers=recipe.num_workers,
        generator=torch.Generator(),  # Or each iter() would draw from the stream that dropout uses.
    )
