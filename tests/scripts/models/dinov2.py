"""DINOv2 from transformers' weights: patches by a matrix, torch's own attention, and stacked layer scales."""

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, old, heads):
        super().__init__()
        width = len(old("norm1.weight"))
        self.before = nn.LayerNorm(width, eps=1e-6)
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.between = nn.LayerNorm(width, eps=1e-6)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.scales = nn.Parameter(torch.stack([old("layer_scale1.lambda1"), old("layer_scale2.lambda1")]))
        names = {"before": "norm1", "between": "norm2", "up": "mlp.fc1", "down": "mlp.fc2"}
        names["attention.out_proj"] = "attention.o_proj"
        state = {f"{mine}.{kind}": old(f"{its}.{kind}") for mine, its in names.items() for kind in ("weight", "bias")}
        for kind in ("weight", "bias"):
            parts = [old(f"attention.{name}_proj.{kind}") for name in "qkv"]
            state[f"attention.in_proj_{kind}"] = torch.cat(parts)
        self.load_state_dict(state, strict=False)

    def forward(self, x):
        normal = self.before(x)
        mixed = self.attention(normal, normal, normal, need_weights=False)[0]
        x = x + mixed * self.scales[0]
        hidden = self.up(self.between(x))
        hidden = F.gelu(hidden)
        return x + self.down(hidden) * self.scales[1]


class Port(nn.Module):
    def __init__(self, old, config):
        super().__init__()
        self.patch = config.patch_size
        self.project = nn.Parameter(old["embeddings.patch_embeddings.projection.weight"].flatten(1))
        self.bias = nn.Parameter(old["embeddings.patch_embeddings.projection.bias"])
        self.first, self.places = (nn.Parameter(old[f"embeddings.{n}"]) for n in ("cls_token", "position_embeddings"))
        self.gain, self.shift = nn.Parameter(old["layernorm.weight"]), nn.Parameter(old["layernorm.bias"])
        layers = range(config.num_hidden_layers)
        self.blocks = nn.Sequential(
            *(Block(lambda name, n=n: old[f"encoder.layer.{n}.{name}"], config.num_attention_heads) for n in layers)
        )

    def forward(self, pixel_values):
        patches = F.unfold(pixel_values, self.patch, stride=self.patch).mT
        x = F.linear(patches, self.project, self.bias)
        side, known = pixel_values.shape[-1] // self.patch, round((self.places.shape[1] - 1) ** 0.5)
        grid = self.places[:, 1:].unflatten(1, (known, known)).permute(0, 3, 1, 2)
        grid = F.interpolate(grid.float(), (side, side), mode="bicubic", align_corners=False).to(x.dtype)
        x = x + grid.flatten(2).mT
        x = torch.cat([(self.first + self.places[:, :1]).expand(len(x), -1, -1), x], 1)
        x = self.blocks(x)
        return F.layer_norm(x, self.gain.shape, self.gain, self.shift, 1e-6)
