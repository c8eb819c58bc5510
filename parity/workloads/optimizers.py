"""Builds a recipe's optimizer and learning-rate schedule."""

from collections.abc import Iterable

import torch
from torch.optim.lr_scheduler import LambdaLR

from parity.workloads.recipe import Recipe


def build_optimizer(recipe: Recipe, parameters: Iterable[torch.nn.Parameter]) -> torch.optim.Optimizer:
    rate, fused = recipe.learning_rate, recipe.fused or None
    if recipe.optimizer == "adafactor":
        from transformers.optimization import Adafactor

        own = rate is None
        return Adafactor(parameters, lr=rate, scale_parameter=own, relative_step=own, warmup_init=own)
    assert rate is not None
    if recipe.optimizer == "adamw":
        return torch.optim.AdamW(parameters, rate, fused=fused)
    if recipe.workload == "kgt5":
        return torch.optim.AdamW(parameters, rate, eps=1e-6, weight_decay=0, fused=fused)
    return torch.optim.Adam(parameters, rate, fused=fused)


def build_schedule(recipe: Recipe, optimizer: torch.optim.Optimizer, length: int, done: int) -> LambdaLR | None:
    """A schedule of `length` updates, of which `done` are behind it. Step it once for each update."""
    if not recipe.decay and not recipe.warmup_steps:
        return None

    def factor(step: int) -> float:
        step += done
        if step < recipe.warmup_steps:
            return step / recipe.warmup_steps
        return max(0.0, (length - step) / max(1, length - recipe.warmup_steps)) if recipe.decay else 1.0

    return LambdaLR(optimizer, factor)
