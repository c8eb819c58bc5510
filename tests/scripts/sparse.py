"""25 updates, for --every. An argument such as `gradient=7` makes one change, at that update."""

import random
import sys

import torch
from torch import nn

AT = {name: int(update or 0) for name, _, update in (word.partition("=") for word in sys.argv[1:])}

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout() if "drops" in AT else nn.Tanh(), nn.Linear(8, 1))
parts = [model[:2], model[2:]] if "two-optimizers" in AT else [model]
optimizers = [torch.optim.SGD(part.parameters(), 0.1) for part in parts]
for update in range(1, 26):
    inputs, optimizer = torch.randn(8, 4), optimizers[update % len(optimizers)]
    optimizer.param_groups[0]["lr"] = 0.05 if update == AT.get("rate") else 0.1 * (update > AT.get("rests", 0))
    model.zero_grad()
    if update == AT.get("draws"):
        torch.rand(1)
    outputs = model(inputs)
    if update == AT.get("noise"):
        outputs.register_hook(lambda gradient: gradient * random.SystemRandom().uniform(1, 1.01))
    (outputs - inputs.sum(1, keepdim=True)).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01 if update == AT.get("clips") else 100)
    last = optimizer.param_groups[0]["params"][0]
    if update == AT.get("gradient"):
        last.grad[-1, -1] += 1e-3
    if update == AT.get("nan"):
        last.grad[-1, -1] = float("nan")
    optimizer.step()
    if "clamps" in AT:
        optimizer.param_groups[0]["params"][0].data.clamp_(-0.2, 0.2)
    if update == AT.get("shrinks"):
        model[0].weight.data *= 0.9
    if update == AT.get("buffer"):
        model[1].running_var += 1
