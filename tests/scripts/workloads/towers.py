"""A workload that asks more of the interface: no transformers, and nothing as the example has it."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import nn

import parity

print("Towers is being imported")


class Pairs:
    def __init__(self, size):
        self.rows = [torch.randn(random.randint(2, 6), 4) for _ in range(size)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"steps": self.rows[index] * random.uniform(0.9, 1.1) + np.random.normal(0, 0.1), "name": str(index)}


@dataclass(frozen=True)
class Views:
    views: tuple[torch.Tensor, torch.Tensor]
    names: list[str]

    def to(self, device, **_):
        return Views(tuple(view.to(device) for view in self.views), self.names)


class Encoder(nn.Module):
    def __init__(self, features, sizes):
        super().__init__()
        self.lstm, self.norm, self.drop = (
            nn.LSTM(features, sizes[0], batch_first=True),
            nn.BatchNorm1d(sizes[0]),
            nn.Dropout(),
        )
        self.head, self.unused = nn.Linear(*sizes), nn.Linear(1, 1)
        self.register_buffer("seen", torch.zeros(()), persistent=False)

    def train(self, mode=True):
        self.gain = 1.0 if mode else 0.5
        return super().train(mode)

    def encode(self, steps):
        if self.training:
            self.seen += steps.detach().mean()
        return self.head(self.drop(self.norm(self.lstm(steps)[0][:, -1]))) * self.gain + self.seen.clone() / 100


@dataclass
class Towers(parity.Workload):
    sizes: tuple[int, int] = (6, 3)
    distance: Literal["dot", "cosine"] = "dot"
    mask: bool = True

    presets = {"small": {"batch_size": 4, "epochs": 2, "learning_rate": lambda ranks: 0.01 * ranks, "warmup_steps": 2}}
    best = ("hits",)

    def examples(self):
        self.features = 4
        return torch.utils.data.random_split(Pairs(59), [46, 13])

    def collate(self, examples):
        steps = nn.utils.rnn.pad_sequence([example["steps"] for example in examples], batch_first=True)
        masked = steps * (torch.rand_like(steps) > 0.2 * self.mask)
        return Views((steps, masked), [example["name"] for example in examples])

    def build_model(self):
        return Encoder(self.features, self.sizes)

    def similarity(self, model, batch):
        first, second = map(model.encode, batch.views)
        return first @ (nn.functional.normalize(second) if self.distance == "cosine" else second).T

    def loss(self, model, batch):
        return -self.similarity(model, batch).log_softmax(1).diagonal().mean()

    def scores(self, model, batch):
        similarity = self.similarity(model, batch).float()
        return {"prediction": similarity.argmax(1), "range": torch.stack(similarity.aminmax(dim=1), 1)}

    def metrics(self, scores):
        hits = scores["prediction"] == torch.arange(len(scores["prediction"])) % self.recipe.batch_size
        return {"hits": hits.sum(), "widest": scores["range"].diff().max()}

    def build_optimizer(self, model):
        groups = [{"params": model.head.parameters(), "momentum": 0.5}, {"params": model.lstm.parameters()}]
        return torch.optim.SGD(groups, self.recipe.learning_rate, momentum=0.9)

    def decay(self, done, total):
        return (1 + math.cos(math.pi * done / total)) / 2
