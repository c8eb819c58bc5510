"""Models that are fed with no DataLoader, or whose loss depends on the whole batch."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from model import WORDS, number
from torch import nn

world, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
window = number("window", 1)
size = number("batch", 16) // world // window
torch.manual_seed(0)
text, points = torch.randint(20, (600,)), torch.randn(200, 6)
values = points.sum(1, keepdim=True).sin()
draws = torch.Generator().manual_seed(number("draws", 0) + rank)


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(20, 8), nn.Tanh(), nn.Linear(8, 20))

    def forward(self, x, y):
        return F.cross_entropy(self.layers(x).flatten(0, 1), y.flatten(), label_smoothing=number("smoothing", 0.0))


def fetch():
    if "language" in WORDS:
        starts, shift = torch.randint(580, (size,), generator=draws), number("shift", 1)
        return [torch.stack([text[start + by : start + by + 8] for start in starts]) for by in (0, shift)]
    chosen = torch.randint(200, (size,), generator=draws)
    return points[chosen] * number("scale", 1.0), values[chosen]


def loss(x, y):
    if "language" in WORDS:
        return model(x, y)
    if "contrastive" in WORDS:
        return F.cross_entropy(model(x) @ model(x.flip(1)).T, torch.arange(size))
    return (model(x)[:, :1] - y).square().mean() if "own-loss" in WORDS else F.mse_loss(model(x)[:, :1], y)


norm = nn.BatchNorm1d(12, momentum=number("momentum", 0.1)) if "batch-norm" in WORDS else nn.Identity()
model = Language() if "language" in WORDS else nn.Sequential(nn.Linear(6, 12), norm, nn.Tanh(), nn.Linear(12, 4))
if world > 1:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
batch = fetch()
for _ in range(number("steps", 6)):
    for _ in range(window):
        value, batch = loss(*batch), fetch()
        (value / window).backward()
    optimizer.step()
    optimizer.zero_grad()
if world > 1:
    dist.barrier()
    dist.destroy_process_group()
