"""Arithmetic that is exact in float32, so that it gives the same bits on every processor."""

import sys

import torch
from torch import nn

CHANGES = set(sys.argv[1:])
model = nn.Linear(2, 2)
model.load_state_dict({"weight": torch.tensor([[1.0, -2], [3, 4]]), "bias": torch.tensor([0.0, 1])})
optimizer = torch.optim.SGD(model.parameters(), 0.25, momentum=0.5)
examples = torch.arange(16.0).view(8, 2)
for epoch in range(2):
    for batch in torch.utils.data.DataLoader(examples.roll(epoch, 0), 4):
        (model(batch).sum() / (4 if "halved-late" in CHANGES and epoch else 2)).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        model(examples)
if "saves" in CHANGES:
    torch.save(model.state_dict(), "model.pt")
