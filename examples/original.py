"""A plain torch loop, which port.py is meant to reproduce."""

import task
import torch

model, loader = task.make_model(), task.make_loader()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, task.UPDATES)

for _ in range(task.EPOCHS):
    for points, labels in loader:
        torch.nn.functional.cross_entropy(model(points), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
