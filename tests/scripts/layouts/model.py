"""A tiny tagger with one attention layer, and sentences of uneven length."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WORDS = set(sys.argv[1:])
TAGS, WIDTH, LONGEST, PAD = 7, 16, 12, 29


def number(name, default):
    return next((type(default)(word.partition("=")[2]) for word in WORDS if word.startswith(f"{name}=")), default)


def sentences():
    generator = torch.Generator().manual_seed(number("seed", 0))
    lengths = torch.randint(3, LONGEST + 1, (number("examples", 48),), generator=generator)
    return [torch.randint(PAD, (length,), generator=generator) for length in lengths]


def collate(rows):
    rows = [row[:6] for row in rows] if "truncates" in WORDS else rows
    words = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD)
    if "fixed-width" in WORDS:
        words = F.pad(words, (0, LONGEST - words.shape[1]), value=PAD)
    tags = (words % TAGS).masked_fill(words == PAD, -100)
    if "masks" in WORDS:
        words = words.masked_fill((torch.rand(words.shape) < number("mask", 0.15)) & (words != PAD), 0)
    return {"words": words, "tags": tags}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.dropout = nn.Dropout(number("dropout", 0.0))

    def forward(self, x, real):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        if "plain-attention" in WORDS:
            odds = (q @ k.mT / WIDTH**0.5).masked_fill(~real[:, None], -torch.inf).softmax(-1)
            x = x + self.dropout(odds) @ v
        else:
            x = x + F.scaled_dot_product_attention(q, k, v, real[:, None], self.dropout.p * self.training)
        inner = F.gelu(self.up(x), approximate="tanh" if "tanh" in WORDS else "none")
        inner = inner * (1 + 0.1 * torch.randn_like(inner)) if "noisy" in WORDS else inner
        return x + self.dropout(self.down(inner.detach() + 0 * inner if "detached" in WORDS else inner))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.block, self.head = nn.Embedding(PAD + 1, WIDTH), Block(), nn.Linear(WIDTH, TAGS)
        self.temperature = nn.Parameter(torch.ones(1))

    def forward(self, words):
        given = self.embedding(words) * self.temperature, words != PAD
        return self.head(
            checkpoint(self.block, *given, use_reentrant=False) if "recompute" in WORDS else self.block(*given)
        )
