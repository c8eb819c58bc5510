"""Builds a workload's model and schedule as the run contract says, and exports the model."""

import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LambdaLR

from parity.errors import UsageError
from parity.storage import atomically
from parity.workloads.interface import Workload


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def build_model(workload: Workload) -> Any:
    """The model at the start of the run: seeded, and in train mode."""
    seed_everything(workload.recipe.seed)
    model = workload.build_model()
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"build_model must return a torch.nn.Module, not {type(model).__name__}.")
    model.train()
    for parameter in model.parameters():
        # Memory-mapped weights are misaligned, which changes last bits unless a framework happens to copy them.
        parameter.data = parameter.data.clone()
    return model


class Objective(torch.nn.Module):
    """A workload's loss as a module. Wrapped in DDP, it lets the loss call the model in any way, and more than once."""

    def __init__(self, workload: Workload, model: torch.nn.Module) -> None:
        super().__init__()
        self.workload, self.model = workload, model

    def forward(self, batch: Any) -> torch.Tensor:
        return self.workload.loss(self.model, batch)


def stepped_by(optimizer: torch.optim.Optimizer) -> list[torch.nn.Parameter]:
    """Only these are clipped. Any other's gradient piles up, until a framework happens to clear it."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def build_schedule(workload: Workload, optimizer: torch.optim.Optimizer, length: int, done: int) -> LambdaLR | None:
    """A schedule of `length` updates, of which `done` are behind it. Step it once for each update."""
    warm_up = workload.recipe.warmup_steps
    if not workload.recipe.decay and not warm_up:
        return None

    def factor(step: int) -> float:
        step += done
        return step / warm_up if step < warm_up else workload.decay(step - warm_up, max(1, length - warm_up))

    return LambdaLR(optimizer, factor)


def export_model(workload: Workload, model: Any, folder: Path) -> None:
    with atomically(folder) as scratch:
        scratch.mkdir()
        workload.export(model, scratch)
