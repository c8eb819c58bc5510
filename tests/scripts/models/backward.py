"""Trains a small network. Each argument changes its backward pass, and leaves its outputs as they are."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WORDS = set(sys.argv[1:])
torch.manual_seed(0)
INPUTS = torch.randn(16, 6)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last, self.scale = nn.Linear(6, 10), nn.Linear(10, 10), nn.Linear(10, 3), 1.0
        if "module-hook" in WORDS:
            self.middle.register_full_backward_hook(lambda module, given, _: (given[0] * 0.9,))
        if "weight-hook" in WORDS:
            self.middle.weight.register_hook(lambda gradient: gradient * 0.9)

    def block(self, x):
        hidden = self.middle(x)
        hidden = torch.tanh(hidden * self.scale)
        return x + hidden

    def forward(self, x):
        self.scale = 1.5
        x = checkpoint(self.first, x, use_reentrant=True) if "frozen-input" in WORDS else self.first(x)
        gate = x.sigmoid()
        if "detach" in WORDS:
            gate = gate.detach()
        if "hook" in WORDS:
            gate.register_hook(lambda gradient: gradient * 0.9)
        x = x * gate
        x = checkpoint(self.block, x, use_reentrant="reentrant" in WORDS) if "checkpoint" in WORDS else self.block(x)
        self.scale = 1.4 if "stale" in WORDS else 1.5
        return self.last(x)


model = Model()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for batch in torch.utils.data.DataLoader(INPUTS, 8):
    F.cross_entropy(model(batch), batch[:, :3].argmax(1)).backward()
    optimizer.step()
    optimizer.zero_grad()
