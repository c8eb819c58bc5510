"""Training scripts of unusual shapes, for recorder.py: python benchmarks/shapes.py SHAPE SIZE

Each prints the median seconds of a step, and its peak memory.
"""

import json
import resource
import sys
import time
from collections.abc import Callable
from statistics import median

import torch
from torch import nn


def train(net: nn.Module, optimizer: torch.optim.Optimizer, batch: Callable[[], torch.Tensor], updates: int) -> float:
    seconds = []
    for _ in range(updates):
        start = time.perf_counter()
        optimizer.zero_grad()
        net(batch()).square().mean().backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    return median(seconds)


def tensors(count: int) -> float:
    net = nn.Sequential(*(nn.Linear(8, 8) for _ in range(count // 2)))
    return train(net, torch.optim.SGD(net.parameters(), 0.01), lambda: torch.randn(4, 8), 12)


def updates(count: int) -> float:
    net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
    return train(net, torch.optim.SGD(net.parameters(), 0.01), lambda: torch.randn(4, 8), count)


def sparse(rows: int) -> float:
    net = nn.Embedding(rows, 32, sparse=True)
    return train(net, torch.optim.SGD(net.parameters(), 0.01), lambda: torch.randint(rows, (64,)), 3)


def evaluates(batches: int) -> float:
    """Without no_grad."""
    net = nn.Sequential(nn.Linear(8, 16), nn.Dropout(), nn.Linear(16, 4))
    seconds = train(net, torch.optim.SGD(net.parameters(), 0.01), lambda: torch.randn(4, 8), 3)
    net.eval()
    for _ in range(batches):
        net(torch.randn(4, 8))
    return seconds


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    step = {each.__name__: each for each in (tensors, updates, sparse, evaluates)}[sys.argv[1]](int(sys.argv[2]))
    print(json.dumps({"step": step, "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000}))
