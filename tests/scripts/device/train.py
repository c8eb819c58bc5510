"""A tagger of token sequences, on an accelerator. Each argument changes one thing, and `name=value` sets a number."""

import copy
import json
import os
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from accelerator import DEVICE, measured
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WORDS = dict(word.partition("=")[::2] for word in sys.argv[1:])
device = "cpu" if "host" in WORDS else DEVICE


def number(name, default):
    return type(default)(WORDS.get(name, default))


class Jitter(torch.autograd.Function):
    """A kernel of the user's own whose backward does not repeat, on any device."""

    @staticmethod
    def forward(context, values):
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        chance = torch.Generator().manual_seed(int.from_bytes(os.urandom(4)))
        signs = torch.randint(-1, 2, gradient.shape, generator=chance).to(gradient)
        return gradient * (1 + signs * number("size", 1.0) * torch.finfo(gradient.dtype).eps)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix, self.head = nn.Embedding(12, 16), nn.Linear(16, 24), nn.Linear(24, number("tags", 5))
        if "frozen-draw" in WORDS:
            self.offset = nn.Parameter(torch.randn(24, device=device), requires_grad=False)

    def forward(self, tokens):
        hidden = self.table(tokens)
        if "jitter" in WORDS:
            hidden = Jitter.apply(hidden)
        hidden = self.mix(hidden) + getattr(self, "offset", 0)
        hidden = F.relu(hidden) if "relu" in WORDS else F.gelu(hidden, approximate=WORDS.get("gelu", "none"))
        if "kernel-dropout" in WORDS:
            hidden = torch.native_dropout(hidden, number("dropout", 0.1), self.training)[0]
        else:
            hidden = F.dropout(hidden, number("dropout", 0.1), self.training)
        return self.head(hidden).transpose(1, 2)


class Masked(TensorDataset):
    """Augments on the device."""

    def __getitem__(self, index):
        tokens, tags = super().__getitem__(index)
        return tokens * (torch.rand(tokens.shape, device=device) > 0.2), tags


def one_ahead(loader):
    """As Accelerate and Lightning fetch."""
    held = []
    for batch in loader:
        held.append(batch)
        if len(held) > 1:
            yield held.pop(0)
    yield from held


def batches(size):
    if "no-loader" in WORDS:
        return [(TOKENS[rows], TAGS[rows]) for rows in torch.randperm(len(TOKENS)).split(size)]
    data = (TOKENS.to(device), TAGS.to(device)) if {"resident", "augment"} & WORDS.keys() else (TOKENS, TAGS)
    loader = DataLoader((Masked if "augment" in WORDS else TensorDataset)(*data), size, shuffle=True)
    return one_ahead(loader) if "ahead" in WORDS else iter(loader)


def evaluate():
    model.eval()
    with torch.no_grad():
        for tokens in TOKENS[:16].split(8):
            model(tokens.to(device, non_blocking=True))
    model.train()


def update(stream, step):
    for _ in range(window):
        tokens, tags = (each.to(device, non_blocking=True) for each in next(stream))
        with torch.autocast(device, torch.bfloat16, enabled="autocast" in WORDS):
            scores = model(tokens)
            smoothing = number("smoothing", 0.0) if step >= number("from", 0) else 0.0
            if "cheap-loss" in WORDS:
                loss = scores[:, 0].mean()
            else:  # Flat, since CUDA has no deterministic kernel for more dimensions.
                loss = F.cross_entropy(scores.transpose(1, 2).flatten(0, 1), tags.flatten(), label_smoothing=smoothing)
            if "teacher" in WORDS:
                with torch.no_grad():
                    taught = teacher(tokens)
                loss = loss + F.mse_loss(scores, taught)
        scaler.scale(loss / window).backward()
    if "clip" in WORDS:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none="keep-gradients" not in WORDS)
    if "evaluate" in WORDS:
        evaluate()


def random_state():
    own = [] if device == "cpu" else [torch.get_device_module(device).get_rng_state()]
    return {"cpu": torch.get_rng_state(), "cuda": own}  # Where transformers' Trainer puts a GPU's.


TOKENS = torch.randint(12, (64, number("length", 6)), generator=torch.Generator().manual_seed(1))
TAGS = (TOKENS + TOKENS.roll(1, 1) // 6) % 5
torch.manual_seed(number("seed", 0))
model, window = Tagger().to(device, torch.bfloat16 if "bf16" in WORDS else None), number("window", 1)
teacher = copy.deepcopy(model).eval() if "teacher" in WORDS else None
settings = {"lr": number("lr", 0.01), "weight_decay": number("decay", 0.01), "fused": "fused" in WORDS or None}
optimizer = torch.optim.AdamW(model.parameters(), **settings)
scaler = torch.amp.GradScaler(device, enabled="scaler" in WORDS)
first, log = 0, []
if "resume" in WORDS:
    saved = torch.load(WORDS["resume"], map_location="cpu")
    model.load_state_dict(saved["model"])
    if "forget" not in WORDS:
        optimizer.load_state_dict(saved["optimizer"])
    torch.set_rng_state(saved["random"]["cpu"])
    for state in saved["random"]["cuda"] if "host-stream-only" not in WORDS else ():
        torch.get_device_module(device).set_rng_state(state)
    first = 1
for epoch in range(first, number("epochs", 2)):
    stream = iter(batches(16 // window))
    for step in range(number("steps", 4)):
        with measured(log):
            update(stream, 4 * epoch + step + 1)
    if "save" in WORDS and epoch == 0:
        torch.save(
            {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "random": random_state()}, WORDS["save"]
        )
if "state-file" in WORDS:
    torch.manual_seed(number("seed", 0))
    torch.save(random_state(), "state.pth")
if "log" in WORDS:
    Path(WORDS["log"]).write_text(json.dumps(log))
