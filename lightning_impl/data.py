"""A LightningDataModule for each workload."""

import lightning as L
import torch
from torch.utils.data import DataLoader

from parity.training.journal import Position
from parity.training.plan import Plan
from parity.workloads.examples import Examples, epoch_order


def deal(order: list[int], batch_size: int, rank: int, ranks: int) -> list[list[int]]:
    """This rank's batches, when whole batches are dealt in turn. On several ranks the tail wraps round."""
    round_size = batch_size * ranks
    total = len(order) if ranks == 1 else -(-len(order) // round_size) * round_size
    filled = [order[index % len(order)] for index in range(total)]
    return [filled[start : start + batch_size] for start in range(rank * batch_size, total, round_size)]


class WorkloadData(L.LightningDataModule):
    """Deals batches itself, because Lightning's DistributedSampler strides over examples and always shuffles.

    The Trainer asks for a new training loader each epoch, which starts at `position`. That is all resuming needs.
    """

    def __init__(self, plan: Plan, position: Position) -> None:
        super().__init__()
        self.plan, self.position = plan, position

    def setup(self, stage: str) -> None:
        self.train_set = Examples(self.plan.recipe, self.plan.prepared, "train")
        self.validation_set = Examples(self.plan.recipe, self.plan.prepared, "validation")

    def train_dataloader(self) -> DataLoader:
        order = epoch_order(self.plan.recipe, len(self.train_set), self.position.epoch)
        return self._loader(self.train_set, order, skip=self.position.batch)

    def val_dataloader(self) -> DataLoader:
        return self._loader(self.validation_set, list(range(len(self.validation_set))))

    def _loader(self, examples: Examples, order: list[int], skip: int = 0) -> DataLoader:
        assert self.trainer is not None
        batches = deal(order, self.plan.recipe.batch_size, self.trainer.global_rank, self.trainer.world_size)
        return DataLoader(
            examples,
            batch_sampler=batches[skip:],
            collate_fn=examples.collate,
            num_workers=self.plan.recipe.num_workers,
            generator=torch.Generator(),  # Or each iter() would draw from the stream that dropout uses.
        )


class MrpcData(WorkloadData):
    """Sentence pairs, shuffled each epoch."""


class PolarityData(WorkloadData):
    """Single sentences, in the order of the seeded split."""


class Kgt5Data(WorkloadData):
    """Prompts and answers, two for each triple, shuffled each epoch."""
