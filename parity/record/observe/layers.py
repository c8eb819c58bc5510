"""A digest for every module's input, output and gradient, for the update whose cause is being traced."""

from __future__ import annotations

from typing import Any

import torch

from ...trace.format import MAX_LAYERS, Record, hexed, rounded
from ..digest.fields import leaves, readable
from ..digest.summaries import summarise
from ..torch_guard import TorchGuard

_GUARD = TorchGuard(lambda error: None)
"""For the hooks that autograd calls. Layers only locate a difference, so a failure here costs no verdict."""


def first_summary(value: Any) -> list[Any]:
    """The digest and sketch of the first tensor in `value`."""
    tensors = [tensor for _, tensor in readable(leaves(value), widen=True)][:1]
    return next(([hexed(digest), rounded(sketch)] for digest, sketch in summarise(tensors)), [None, None])


def note_layer(layers: Record, module: torch.nn.Module, name: str, given: str | None, output: Any) -> None:
    forward, backward = layers.setdefault("forward", []), layers.setdefault("backward", [])
    if len(forward) >= MAX_LAYERS:
        return
    kind = type(module).__name__
    forward.append([name, kind, given, *first_summary(output)])

    def reached(gradient: torch.Tensor) -> None:
        backward.append([name, kind, None, *first_summary(gradient)])

    for _, tensor in list(leaves(output))[:1]:
        if tensor.grad_fn is not None:
            tensor.register_hook(lambda gradient: _GUARD.run(reached, gradient))
