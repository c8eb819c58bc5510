"""Points on two interlocking spirals, and a small network to tell them apart."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.utils.data import DataLoader, Sampler, TensorDataset

POINTS, EPOCHS, UPDATES = 512, 5, 80


class Shuffle(Sampler[int]):
    """A new seeded order for each epoch."""

    epoch = 0

    def __len__(self) -> int:
        return POINTS

    def __iter__(self) -> Iterator[int]:
        self.epoch += 1
        return iter(torch.randperm(POINTS, generator=torch.Generator().manual_seed(self.epoch)).tolist())


def make_loader() -> DataLoader:
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(2, (POINTS,), generator=generator)
    radius = torch.rand(POINTS, generator=generator) + 0.2
    angle = 4 * radius + torch.pi * labels
    points = torch.stack([radius * angle.cos(), radius * angle.sin()], 1)
    return DataLoader(TensorDataset(points, labels), batch_size=32, sampler=Shuffle(), generator=generator)


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
