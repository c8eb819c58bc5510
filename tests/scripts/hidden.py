"""A small actor with a target copy. Each argument switches on a harmless change, or a fault that one may hide."""

import copy
import random
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WORDS = set(sys.argv[1:])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.norm, self.head = nn.Linear(8, 24), nn.BatchNorm1d(4), nn.Linear(8, 3)
        self.register_buffer("gains", torch.linspace(0.7, 1.3, 8), persistent=False)

    def forward(self, x):
        q, k, v = self.qkv(x * self.gains).chunk(3, -1)
        if "fused" in WORDS:
            x = F.scaled_dot_product_attention(q[:, None], k[:, None], v[:, None])[:, 0]
        else:
            x = (q @ k.transpose(1, 2) / 8**0.5).softmax(-1) @ v
        return self.head(F.gelu(self.norm(x), approximate="tanh" if "tanh" in WORDS else "none")).mean(1)


class Plain(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "shrink": 0.9 if "shrinks" in WORDS else 1.0})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.mul_(self.param_groups[0]["shrink"])
            weight.add_(weight.grad, alpha=-self.param_groups[0]["lr"])


torch.manual_seed(0)
names = ["ant", "bee", "cat", "dog", "eel", "fox", "gnu", "hen", "ibis", "jay", "kiwi", "lynx"]
order = list(set(names)) if "sets" in WORDS else random.sample(names, 12) if "unseeded" in WORDS else names
labels = torch.tensor([order.index(name) % 3 for name in names * 2])
loader = DataLoader(TensorDataset(torch.randn(24, 4, 8), labels), 4)
net = Net()
if "narrow-buffer" in WORDS:
    net.gains = net.gains.bfloat16()
target = copy.deepcopy(net).eval()
weights = net.parameters() if "used-up" in WORDS else list(net.parameters())
optimizer = (
    Plain(weights, 0.1) if "own" in WORDS else torch.optim.SGD(weights, 0.1, weight_decay=0.1 * ("decays" in WORDS))
)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 50 if "later" in WORDS else 100)
for step, (x, y) in enumerate(loader):
    scores = net(x)
    loss = F.cross_entropy(scores.bfloat16() if "narrow-loss" in WORDS else scores, y)
    if "target" in WORDS:
        with torch.no_grad():
            wanted = target(x + 1)
        loss = loss + F.mse_loss(scores, wanted)
    if "zero-term" in WORDS:
        chosen = scores * (2 if "doubled" in WORDS else 3)
        loss = loss + (chosen - chosen.detach()).sum()
    if "overflows" in WORDS:
        loss = loss + torch.where(scores.sum() > 1e9, (scores.sum().abs() + 100 * (step == 1)).exp(), 0)
    optimizer.zero_grad()
    loss.backward()
    if nn.utils.clip_grad_norm_(weights, 1e3 if "loose" in WORDS else 1e4 if "looser" in WORDS else 0.1).isfinite():
        optimizer.step()
        schedule.step()
    if "target" in WORDS and step % 2:
        for old, new in zip(target.parameters(), net.parameters(), strict=True):
            old.data.lerp_(new.data, 0.5 if "softer" in WORDS else 1.0)
        for old, new in zip(target.buffers(), () if "stale" in WORDS else net.buffers(), strict=False):
            old.copy_(new)
