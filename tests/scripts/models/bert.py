"""BERT from transformers' weights, as plain functions over one flat table of fused weights."""

import torch
import torch.nn.functional as F
from torch import nn

NAMES = {
    "mix": "attention.output.dense",
    "norm1": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "norm2": "output.LayerNorm",
}


def convert(old, layers):
    new = {name: old[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")}
    for kind in ("weight", "bias"):
        new[f"norm_{kind}"] = old[f"embeddings.LayerNorm.{kind}"]
        for n in range(layers):
            parts = [old[f"encoder.layer.{n}.attention.self.{name}.{kind}"] for name in ("query", "key", "value")]
            new[f"qkv{n}_{kind}"] = torch.cat(parts)
            for mine, theirs in NAMES.items():
                new[f"{mine}{n}_{kind}"] = old[f"encoder.layer.{n}.{theirs}.{kind}"]
    return new


class Port(nn.Module):
    def __init__(self, old, config):
        super().__init__()
        self.heads, self.layers = config.num_attention_heads, config.num_hidden_layers
        self.w = nn.ParameterDict(convert(old, self.layers))

    def norm(self, x, name):
        centred = x - x.mean(-1, keepdim=True)
        variance = x.var(-1, keepdim=True, correction=0)
        scaled = centred * torch.rsqrt(variance + 1e-12)
        return scaled * self.w[f"{name}_weight"] + self.w[f"{name}_bias"]

    def linear(self, x, name):
        return F.linear(x, self.w[f"{name}_weight"], self.w[f"{name}_bias"])

    def forward(self, input_ids, attention_mask):
        x = self.w["word"][input_ids] + self.w["position"][: input_ids.shape[1]]
        x = x + self.w["token_type"][0]
        x = self.norm(x, "norm")
        allowed = attention_mask.bool()[:, None, None]
        for n in range(self.layers):
            q, k, v = self.linear(x, f"qkv{n}").unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
            mixed = F.scaled_dot_product_attention(q, k, v, allowed)
            mixed = mixed.transpose(1, 2).flatten(2)
            x = self.norm(x + self.linear(mixed, f"mix{n}"), f"norm1{n}")
            hidden = F.gelu(self.linear(x, f"up{n}"))
            x = self.norm(x + self.linear(hidden, f"down{n}"), f"norm2{n}")
        return x
