"""A model that only predicts, on an accelerator."""

import sys

import torch
import torch.nn.functional as F
from accelerator import DEVICE
from torch import nn


class Pooler(nn.Module):
    """Sums rows into groups, as a graph network does."""

    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(6, 12), nn.Linear(12, 3)

    def forward(self, rows):
        hidden = rows @ self.inner.weight.T + self.inner.bias if "by-hand" in sys.argv else self.inner(rows)
        hidden = F.gelu(hidden, approximate="tanh" if "tanh" in sys.argv else "none")
        groups = torch.arange(len(rows), device=rows.device) % 2
        sums = torch.index_add(hidden.new_zeros(2, 12), 0, groups, hidden)
        return self.outer(hidden + sums[groups] / len(rows)) * (1.01 if "scaled" in sys.argv else 1)


torch.manual_seed(0)
model, data = Pooler().to(DEVICE).eval(), torch.randn(64, 6)
if "assert" in sys.argv:
    from parity.testing import assert_equivalent

    def port(rows):
        hidden = F.gelu(rows @ model.inner.weight.T + model.inner.bias, approximate=sys.argv[-1])
        return model.outer(hidden)

    reference = nn.Sequential(model.inner, nn.GELU(), model.outer)
    before = torch.get_device_module(DEVICE).get_rng_state()
    print(assert_equivalent(reference, port, data.to(DEVICE).requires_grad_("gradients" in sys.argv)))
    assert torch.equal(before, torch.get_device_module(DEVICE).get_rng_state())
else:
    with torch.no_grad():
        for batch in data.split(32):
            model(batch.to(DEVICE))
