"""A small classification task, and the loop that most cases share."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def examples(count, seed):
    x = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, (x[:, 0] + x[:, 1] > 0).long())


def batches(count=96, seed=0, size=16):
    return DataLoader(examples(count, seed), size)


def layers():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))


def fit(model, optimizer=None, loader=None, epochs=2):
    """Train, and yield after each update."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.05)
    for _ in range(epochs):
        for x, y in loader or batches():
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield


def train(*arguments, **options):
    for _ in fit(*arguments, **options):
        pass


@torch.no_grad()
def score(model, size=16):
    """Accuracy and loss on unseen examples."""
    pairs = [(model(x), y) for x, y in batches(64, 1, size)]
    scores, labels = (torch.cat(part) for part in zip(*pairs, strict=True))
    return (scores.argmax(1) == labels).float().mean().item(), F.cross_entropy(scores, labels).item()


def total(tensors):
    return sum(tensor.double().sum().item() for tensor in tensors)
