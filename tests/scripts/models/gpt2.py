"""GPT-2 from transformers' weights: a matrix each for queries, keys and values, and attention written out."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class Layer(nn.Module):
    def __init__(self, old, heads):
        super().__init__()
        self.heads, width = heads, len(old("ln_1.weight"))
        self.first, self.second = nn.LayerNorm(width, eps=1e-5), nn.LayerNorm(width, eps=1e-5)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        state = {}
        for kind in ("weight", "bias"):
            for name, part in zip("qkv", old(f"attn.c_attn.{kind}").chunk(3, -1), strict=True):
                state[f"{name}.{kind}"] = part.t()
            state[f"out.{kind}"] = old(f"attn.c_proj.{kind}").t()
            state[f"up.{kind}"], state[f"down.{kind}"] = old(f"mlp.c_fc.{kind}").t(), old(f"mlp.c_proj.{kind}").t()
            state[f"first.{kind}"] = old(f"ln_1.{kind}")
            state[f"second.{kind}"] = old(f"ln_2.{kind}")
        self.load_state_dict(state, strict=False)

    def forward(self, x, allowed):
        normal = self.first(x)
        q, k, v = (part(normal).unflatten(-1, (self.heads, -1)) for part in (self.q, self.k, self.v))
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k)
        scores = scores / math.sqrt(q.shape[-1])
        scores = scores.masked_fill(~allowed, torch.finfo(scores.dtype).min)
        mixed = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)
        mixed = mixed.flatten(2)
        x = x + self.out(mixed)
        hidden = self.up(self.second(x))
        hidden = F.gelu(hidden, approximate="tanh")
        return x + self.down(hidden)


class Port(nn.Module):
    def __init__(self, old, config):
        super().__init__()
        old = {name.removeprefix("transformer."): value for name, value in old.items()}
        self.words, self.places = (nn.Parameter(old[f"{name}.weight"]) for name in ("wte", "wpe"))
        self.gain, self.shift = nn.Parameter(old["ln_f.weight"]), nn.Parameter(old["ln_f.bias"])
        self.layers = nn.ModuleList(
            Layer(lambda name, n=n: old[f"h.{n}.{name}"], config.n_head) for n in range(config.n_layer)
        )

    def forward(self, input_ids, attention_mask):
        count = input_ids.shape[1]
        places = torch.arange(count)
        x = self.words[input_ids] + self.places[places]
        allowed = torch.ones(count, count, dtype=torch.bool).tril()
        allowed = allowed & attention_mask.bool()[:, None, None]
        for layer in self.layers:
            x = layer(x, allowed)
        x = F.layer_norm(x, self.gain.shape, self.gain, self.shift, 1e-5)
        return x @ self.words.T
