"""What the DataModules share: dealing an order's batches to the ranks."""

from collections.abc import Callable
from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader, Dataset

from parity.training.journal import Position
from parity.workloads.interface import Workload


def deal(order: list[int], batch_size: int, rank: int, ranks: int) -> list[list[int]]:
    """This rank's batches, when whole batches are dealt in turn. On several ranks the tail wraps round."""
    round_size = batch_size * ranks
    total = len(order) if ranks == 1 else -(-len(order) // round_size) * round_size
    filled = [order[index % len(order)] for index in range(total)]
    return [filled[start : start + batch_size] for start in range(rank * batch_size, total, round_size)]


class DealtData(L.LightningDataModule):
    """Deals batches itself, because Lightning's DistributedSampler strides over examples and always shuffles.

    The Trainer asks for a new training loader each epoch, which starts at `position`. That is all resuming needs.
    """

    def __init__(self, workload: Workload, position: Position) -> None:
        super().__init__()
        self.workload, self.recipe, self.position = workload, workload.recipe, position

    def prepare_data(self) -> None:
        self.workload.prepare()

    def shuffled(self, size: int) -> list[int]:
        generator = torch.Generator().manual_seed(self.recipe.seed + self.position.epoch)
        return torch.randperm(size, generator=generator).tolist()

    def loader(self, examples: Dataset, collate: Callable[..., Any], order: list[int], skip: int = 0) -> DataLoader:
        assert self.trainer is not None
        batches = deal(order, self.recipe.batch_size, self.trainer.global_rank, self.trainer.world_size)
        return DataLoader(
            examples,
            batch_sampler=batches[skip:],
            collate_fn=collate,
            num_workers=self.recipe.num_workers,
            generator=torch.Generator(),  # Or each iter() would draw from the stream that dropout uses.
        )
