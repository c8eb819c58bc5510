"""A small model over long sequences that trains, evaluates, saves and reports. Each argument switches on one change."""

import json
import os

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from model import WORDS, number
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

world, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
CLASSES, LENGTH, WIDTH = 11, number("length", 600), 16
DTYPE = torch.bfloat16 if "bf16-weights" in WORDS else torch.float32


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(CLASSES, WIDTH), nn.LayerNorm(WIDTH)
        self.inner, self.dropout, self.head = nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1), nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens):
        x = self.embedding(tokens)
        if "no-float64" in WORDS and x.dtype is torch.float64:
            raise RuntimeError("the kernel is not implemented for 'Double'")
        positions = torch.arange(LENGTH, dtype=torch.bfloat16 if "narrow-positions" in WORDS else torch.float32)
        rates = torch.arange(WIDTH) / 7
        if "numpy-rates" in WORDS:
            rates = torch.from_numpy(np.arange(WIDTH, dtype=np.float32) / 7)
        x = self.inner(self.norm(x + ((positions.float())[:, None] * rates).sin().to(x.dtype)))
        x = x * (1.0 if x.dtype is torch.float32 else 1.001) if "constant-by-dtype" in WORDS else x
        x = x.flip(-1) if "branch" in WORDS and x.dtype is not torch.float64 else x
        x = x * 1e38 * 1e2 / 1e38 / 1e2 if "overflows" in WORDS else x
        x = F.gelu(
            x, approximate="tanh" if "tanh" in WORDS or ("tanh-in-eval" in WORDS and not self.training) else "none"
        )
        return self.head(F.dropout(x, 0.1) if "always-drops" in WORDS else self.dropout(x))


def loader(count, seed):
    tokens = torch.randint(CLASSES, (count, LENGTH), generator=torch.Generator().manual_seed(seed))
    data = TensorDataset(tokens, (tokens + 1 + (seed and "other-labels" in WORDS)) % CLASSES)
    return DataLoader(data, 4 // world, sampler=DistributedSampler(data, world, rank))


torch.manual_seed(0)
model = net = Net().to(DTYPE)
if "last-bits" in WORDS:  # As other kernels round the same draws.
    net.inner.weight.data = (net.inner.weight.data * (1 + 2e-7)).float()
if path := number("loads", ""):
    net.load_state_dict({name: each for name, each in torch.load(path).items() if name != "held_out_loss"})
if world > 1:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), number("lr", 1e-4))
for update, (tokens, labels) in enumerate(loader(4 * number("updates", 4), seed=0), 1):
    if "gives-up" in WORDS and update == 3 and net.head.weight.dtype is torch.float64:
        break
    if update > number("stops-after", update):
        break
    with torch.autocast("cpu", torch.bfloat16, enabled="bf16" in WORDS):
        scores = model(tokens)
    smoothing = 0.001 * (update == number("smooths-at", 0))
    F.cross_entropy(scores.float().flatten(0, 1), labels.flatten(), label_smoothing=smoothing).backward()
    optimizer.step()
    optimizer.zero_grad()

net.train("stays-in-train-mode" in WORDS)
total = torch.zeros(())
with torch.no_grad():
    for tokens, labels in loader(8 if "half-the-set" in WORDS else 16, seed=1):
        tokens = torch.randint_like(tokens, CLASSES) if "random-inputs" in WORDS else tokens
        total += F.cross_entropy(net(tokens).float().flatten(0, 1), labels.flatten(), reduction="sum")
if world > 1 and "reports-own-share" not in WORDS:
    dist.all_reduce(total)
if not rank:
    state = net.state_dict() | {"held_out_loss": total}
    torch.save(state | ({"head.bias": state["head.bias"] * 1.001} if "saves-other" in WORDS else {}), "model.pt")
    with open(os.environ.get("PARITY_METRICS", os.devnull), "a") as file:
        print(json.dumps({"held_out_loss": float(total) / 16 / LENGTH}), file=file)
if world > 1:
    dist.barrier()
    dist.destroy_process_group()
