"""Trains a gated network, with two matrices or a `fused` one. Each other argument adds a fault."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

WORDS = set(sys.argv[1:])
torch.manual_seed(0)
GATE, UP, DOWN, INPUTS = torch.randn(10, 6), torch.randn(10, 6), torch.randn(3, 10), torch.randn(32, 6)


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return gradient * x.sigmoid() * (1 + x * (1 - x.sigmoid()) * (0.9 if "wrong-backward" in WORDS else 1))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrices = nn.ParameterList([torch.cat([GATE, UP])] if "fused" in WORDS else [GATE, UP])
        self.down = nn.Parameter(DOWN)

    def forward(self, x):
        gate, up = torch.cat([F.linear(x, matrix) for matrix in self.matrices], -1).chunk(2, -1)
        active = Silu.apply(gate) if WORDS & {"fused", "wrong-backward"} else F.silu(gate)
        return F.linear(active * up, self.down * 1.001 if "scaled" in WORDS else self.down)


model = Model()
optimizer = torch.optim.SGD(model.parameters(), 0.011 if "faster" in WORDS else 0.01)
for batch in torch.utils.data.DataLoader(INPUTS, 8):
    F.cross_entropy(model(batch), batch[:, :3].argmax(1), label_smoothing=0.01 * ("smoothing" in WORDS)).backward()
    optimizer.step()
    optimizer.zero_grad()
