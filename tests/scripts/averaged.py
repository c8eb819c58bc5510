"""Keeps copies of the weights that it never calls or saves. Each argument, such as `list=0.9`, adds one."""

import sys

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

ASKED = {name: float(decay or 0) for name, _, decay in (word.partition("=") for word in sys.argv[1:])}

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=20 if "decays" in ASKED else 0)
module = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(ASKED["module"])) if "module" in ASKED else None
shadows = [each.detach().clone() for each in model.parameters()] if "list" in ASKED else []
if "from-zero" in ASKED:
    shadows = list(map(torch.zeros_like, shadows))
loaded = [each.detach().bfloat16() for each in model.parameters()] if "leftovers" in ASKED else []
for _ in range(12):
    optimizer.zero_grad()
    model(torch.randn(8, 8)).square().mean().backward()
    optimizer.step()
    if module:
        module.update_parameters(model)
    for shadow, weight in zip(shadows, model.parameters(), strict=False):
        shadow.lerp_(weight.detach(), 1 - ASKED["list"])
final = [each.detach().half() for each in model.parameters()] if "leftovers" in ASKED else []
