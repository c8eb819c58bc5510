"""Points on two interlocking spirals, and a small network to tell them apart."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS, UPDATES = 5, 80


def make_loader() -> DataLoader:
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(2, (512,), generator=generator)
    radius = torch.rand(512, generator=generator) + 0.2
    angle = 4 * radius + torch.pi * labels
    points = torch.stack([radius * angle.cos(), radius * angle.sin()], 1)
    return DataLoader(TensorDataset(points, labels), batch_size=32, shuffle=True, generator=generator)


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
