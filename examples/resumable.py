"""original.py with a checkpoint after two epochs. With --resume it goes on from there, and has forgotten something."""

import sys

import task
import torch

model, loader = task.make_model(), task.make_loader()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

first = 0
if "--resume" in sys.argv:
    saved = torch.load("runs/resumable.pt")
    model.load_state_dict(saved["model"])
    torch.set_rng_state(saved["random"])
    first = loader.sampler.epoch = saved["epoch"]

for epoch in range(first, task.EPOCHS):
    for points, labels in loader:
        torch.nn.functional.cross_entropy(model(points), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    if epoch == 1:
        torch.save({"model": model.state_dict(), "random": torch.get_rng_state(), "epoch": 2}, "runs/resumable.pt")
