"""Two models and two optimizers, a frozen teacher, tied weights and dataclass batches, with no DataLoader."""

import sys
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss

CHANGES = set(sys.argv[1:])


@dataclass
class Noise:
    values: torch.Tensor


class Maker(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        if "untied" not in CHANGES:
            self.second.weight = self.first.weight

    def forward(self, noise):
        return self.second(self.first(noise.values).tanh())


torch.manual_seed(0)
maker, critic = Maker(), nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 1))
teacher = nn.Linear(6, 6).requires_grad_(False)
if "markup" in CHANGES:
    critic.register_parameter("<script>alert(1)</script>\x1b[31m[bold]", nn.Parameter(torch.rand(2) + len(CHANGES)))
real = torch.randn(40, 6) * (2 if "rescaled" in CHANGES else 1)
making = torch.optim.Adam(maker.parameters(), 0.01, betas=(0.5 if "other-betas" in CHANGES else 0.9, 0.999))
judging = torch.optim.RMSprop(critic.parameters(), 0.02 if "other-rate" in CHANGES else 0.01)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-100, enabled="overflows" in CHANGES)
batches = list(real.split(8))
if "reversed" in CHANGES:
    batches.reverse()


def step(optimizer, loss):
    if "clears-after" not in CHANGES:
        optimizer.zero_grad()
    scaler.scale(loss * 8).backward()
    scaler.step(optimizer)
    scaler.update()
    if "clears-after" in CHANGES:
        optimizer.zero_grad()


def iteration(batch):
    noise = Noise(torch.randn(8, 6))
    fake = maker(noise)
    scores = torch.cat([critic(batch), critic(fake.detach())])
    step(judging, binary_cross_entropy_with_logits(scores, torch.arange(16.0).lt(8).float()[:, None]))
    with torch.no_grad():
        hint = teacher(noise.values)
    step(making, mse_loss(fake, hint) - critic(fake).mean())


if "compiled-step" in CHANGES:
    iteration = torch.compile(iteration, backend="eager")
for batch in batches:
    iteration(batch)
