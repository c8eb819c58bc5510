"""The model of reference_model.py with fused weights and kernels, two sentences at a time. It has one mistake."""

import torch
import torch.nn.functional as F
from reference_model import model, sentences
from torch import nn


class Port(nn.Module):
    def __init__(self, old):
        super().__init__()
        self.table, self.out = nn.Parameter(old["embed.weight"]), nn.Parameter(old["head.weight"].T)
        self.qkv = nn.Parameter(torch.cat([old["q.weight"], old["k.weight"], old["v.weight"]]))

    def forward(self, tokens):
        x = self.table[tokens]
        q, k, v = F.linear(F.rms_norm(x, [16], eps=1e-5), self.qkv).chunk(3, -1)
        return (x + F.scaled_dot_product_attention(q, k, v, is_causal=True)) @ self.out


port = Port(model.state_dict())
with torch.no_grad():
    for batch in sentences.split(2):
        print(port(batch).argmax(-1))
