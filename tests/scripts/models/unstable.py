"""Trains one attention layer, whose mask of -inf is sound. Each argument makes a NaN or an infinity in another way."""

import os
import sys

import torch
import torch.nn.functional as F
from torch import nn

WORDS = set(sys.argv[1:])
torch.manual_seed(0)
INPUTS = torch.randn(24, 5, 6)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * gradient.relu() / gradient.relu() * 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 6), nn.Linear(6, 3)

    def forward(self, x, late):
        x = self.first(x)
        allowed = torch.ones(5, 5).tril(-1 if "empty-row" in WORDS and late else 0)
        scores = (x @ x.mT).masked_fill(allowed == 0, -torch.inf) + torch.ones(5, 5).tril().log()
        x = scores.softmax(-1) @ x
        x = Doubled.apply(x) if "own-backward" in WORDS and late else x * 2
        if "root" in WORDS and late:
            x = x + (x - x).sqrt()
        if "overflow" in WORDS and late:
            large = (x * 0 + 100).exp()
            x = x * (large / large)
        return self.last(x).mean(1)


model = trained = Model()
if "WORLD_SIZE" in os.environ:
    torch.distributed.init_process_group("gloo")
    trained = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step, batch in enumerate(torch.utils.data.DataLoader(INPUTS, 6)):
    late = step >= 2 and os.environ.get("RANK", "1") == "1"
    labels = batch[:, 0, :3].argmax(1)
    batch[0, 0, 0] *= float("nan") if "data" in WORDS and late else 1
    F.cross_entropy(trained(batch, late), labels).backward()
    if "normalised" in WORDS and late:
        model.last.bias.grad /= model.last.bias.grad.norm().floor().clamp(max=0)
    optimizer.step()
    optimizer.zero_grad()
