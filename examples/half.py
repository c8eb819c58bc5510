"""A small language model in bf16. With --tanh, its GELU is the approximate one, as a fused kernel's may be."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
gelu = nn.GELU("tanh" if "--tanh" in sys.argv else "none")
model = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 64), gelu, nn.Linear(64, 50))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)

for update in range(1, 41):
    words = torch.randint(50, (16, 12))
    with torch.autocast("cpu", torch.bfloat16):
        scores = model(words)
    loss = F.cross_entropy(scores.float().flatten(0, 1), (words * 7 % 50).flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if update % 10 == 0:
        print(f"{loss.item():.3f}", end=" ")
