"""A small CNN with batch norm on generated pictures: what the scripts beside this one have in common."""

import json
import os
import sys

import torch
from torch import nn

CHANGES = set(sys.argv[1:])
SEED, BATCH, EPOCHS, COUNT = 3, 8, 2, 32


def pictures(count, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (count,), generator=generator)
    images = torch.rand(count, 1, 6, 6, generator=generator) + labels.view(-1, 1, 1, 1) / 4
    if "unscaled-pixels" in CHANGES:
        images = images * 255
    if "shifted-labels" in CHANGES:
        labels = (labels + 1) % 3
    return torch.utils.data.TensorDataset(images, labels)


class Leak(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        return value.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * 0.5


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 4, 3, bias=False)
        self.norm = nn.BatchNorm2d(4, momentum=0.2 if "norm-momentum" in CHANGES else 0.1)
        self.act = nn.GELU() if "other-activation" in CHANGES else nn.ReLU()
        self.hidden = nn.Linear(64, 32 if "wider" not in CHANGES else 40)
        self.drop = nn.Dropout(0.25)
        self.head = nn.Linear(self.hidden.out_features, 3)
        if "other-initialiser" in CHANGES:
            nn.init.kaiming_normal_(self.hidden.weight)

    def forward(self, images):
        features = self.act(self.norm(self.conv(images))).flatten(1)
        if "noisy" in CHANGES:
            features = features * (1 + int.from_bytes(os.urandom(2), "big") * 1e-6)
        if "rounding" in CHANGES:
            features = features * 3 / 3
        if "checkpointing" in CHANGES:
            features = torch.utils.checkpoint.checkpoint(self.hidden, features, use_reentrant=False)
        else:
            features = self.hidden(features)
        if "halved-gradient" in CHANGES:
            features = Leak.apply(features)
        return self.head(self.drop(features))


def network():
    if "unseeded" not in CHANGES:
        torch.manual_seed(SEED + ("other-seed" in CHANGES))
    net = Net()
    net.conv.requires_grad_("frozen-conv" not in CHANGES)
    return net


def optimizer(parameters):
    if "adam" in CHANGES:
        return torch.optim.Adam(parameters, 0.05)
    rate = 0.0 if "zero-rate" in CHANGES else 1e30 if "explodes" in CHANGES else 0.05
    return torch.optim.SGD(parameters, rate, momentum=0.9, nesterov="nesterov" in CHANGES)


def schedule(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.8 if "other-decay" in CHANGES else 0.5)


def criterion(logits, labels):
    smoothing = 0.1 if "label-smoothing" in CHANGES else 0.0
    reduction = "sum" if "summed-loss" in CHANGES else "mean"
    return nn.functional.cross_entropy(logits, labels, label_smoothing=smoothing, reduction=reduction)


class Order(torch.utils.data.Sampler):
    def __init__(self):
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = 0 if "stale-epoch" in CHANGES else epoch

    def __len__(self):
        return COUNT

    def __iter__(self):
        seed = self.epoch + 50 * ("other-order" in CHANGES)
        return iter(torch.randperm(COUNT, generator=torch.Generator().manual_seed(seed)).tolist())


def loaders():
    train, valid = pictures(COUNT, 0), pictures(12, 2 if "other-validation" in CHANGES else 1)
    if "half-the-data" in CHANGES:
        train = torch.utils.data.Subset(train, range(COUNT // 2))
    size = BATCH // 2 if "smaller-batch" in CHANGES else BATCH
    if "tutorial" in CHANGES:
        return torch.utils.data.DataLoader(train, size, shuffle=True), torch.utils.data.DataLoader(valid, 4)
    workers = {"num_workers": 2, "persistent_workers": True} if "workers" in CHANGES else {}
    private = None if "loader-draws" in CHANGES else torch.Generator()
    return (
        torch.utils.data.DataLoader(train, size, sampler=Order(), generator=torch.Generator(), **workers),
        torch.utils.data.DataLoader(valid, 4, generator=private),
    )


def report(**metrics):
    if path := os.environ.get("PARITY_METRICS"):
        with open(path, "a") as file:
            print(json.dumps(metrics), file=file)
