"""Loaders for `accelerator.prepare`, which deals their batches to the ranks."""

from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader, Sampler

from parity.training.plan import Plan
from parity.workloads.examples import Examples, epoch_order
from parity.workloads.recipe import Recipe


class EpochOrder(Sampler[int]):
    """The whole data set's order. A DistributedSampler would be sharded a second time by `prepare`."""

    def __init__(self, recipe: Recipe, size: int) -> None:
        self.recipe, self.size, self.epoch = recipe, size, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[int]:
        return iter(epoch_order(self.recipe, self.size, self.epoch))


def make_loader(plan: Plan, split: str, order: EpochOrder | None = None) -> DataLoader:
    examples = Examples(plan.recipe, plan.prepared, split)
    return DataLoader(
        examples,
        plan.recipe.batch_size,
        sampler=order,
        collate_fn=examples.collate,
        num_workers=plan.recipe.num_workers,
        generator=torch.Generator(),  # Or each iter() would draw from the stream that dropout uses.
    )
