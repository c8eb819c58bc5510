"""A small classifier that only predicts. Each argument builds it in another way, or adds a fault."""

import sys

import numpy
import torch
import torch.nn.functional as F
from torch import nn

WORDS = set(sys.argv[1:])
torch.manual_seed(0)
SAVED = {"weight": torch.randn(12, 6), "bias": torch.randn(12), "gain": torch.rand(6) + 0.5, "head": torch.randn(3, 12)}
DATA = torch.randn(8, 6)


def activation(x):
    if "numpy" in WORDS:
        return torch.from_numpy(numpy.tanh(x.numpy() * (1.001 if "wrong-kernel" in WORDS else 1)))
    if "no-float64" in WORDS:
        assert x.dtype == torch.float32, "this kernel has only float32"
        return torch.tanh(x * (1.001 if "wrong-kernel" in WORDS else 1))
    return x.tanh()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(6, 12), nn.Linear(12, 3, bias=False)
        self.register_buffer("gain", torch.ones(6) if "folded" in WORDS else SAVED["gain"])
        self.first.weight.data.copy_(SAVED["weight"])
        self.first.bias.data[:] = SAVED["bias"]
        if "folded" in WORDS:
            self.first.weight.data.mul_(SAVED["gain"])
        if "unseeded" in WORDS:
            torch.seed()
            nn.init.normal_(self.head.weight)
        else:
            self.head.load_state_dict({"weight": SAVED["head"]})

    def forward(self, x):
        hidden = activation(self.first(x * self.gain))
        scores = F.linear(hidden, self.head.weight)
        return scores.flip(0) if "flipped" in WORDS else scores[:1].expand_as(scores) if "stale" in WORDS else scores


dtype = torch.bfloat16 if "bf16" in WORDS else torch.float32
model = Model().to(dtype).eval()
model = torch.compile(model, backend="eager") if "compiled" in WORDS else model
with torch.no_grad():
    for batch in DATA.to(dtype).split(2 if "pairs" in WORDS else 4):
        print(batch.sum() if "no-model" in WORDS else model(batch))
