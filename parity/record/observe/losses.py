"""The loss that is given to backward."""

from __future__ import annotations

import re
from typing import Any

import torch

from ...trace.format import Record, hexed
from ..digest.digests import combine
from ..digest.fields import Field, leaves, readable

_NODES_TO_SEARCH = 12
_REDUCTIONS = {0: "none", 1: "mean", 2: "sum"}


def _criterion(loss: torch.Tensor) -> Record:
    """The loss function and its target, from the top of the autograd graph: labels often never enter the model."""
    nodes: list[Any] = [loss.grad_fn]
    for node in nodes:
        saved = getattr(node, "_raw_saved_target", None)
        # A target that is packed away, as checkpointing does, can be unpacked only once.
        if saved is not None and getattr(saved, "unpack_hook", True) is None:
            name = re.sub(r"Backward\d*$", "", type(node).__name__)
            found = {"function": f"{name} ({_REDUCTIONS.get(getattr(node, '_saved_reduction', 1))})"}
            for _, target in readable([("target", node._saved_target)]):
                found["target"] = hexed(Field("target", target.view(1, -1).cpu().double()).digest)
            return found
        if node is not None and len(nodes) < _NODES_TO_SEARCH:
            nodes += [parent for parent, _ in node.next_functions if parent is not None]
    return {}


def describe_loss(tensors: Any, scale: float | None) -> Record:
    """`scale` is a gradient scaler's. The value is without it, and the digest is of the loss as backward gets it."""
    given = list(leaves(tensors))
    values = readable(given, widen=True)
    return {
        "value": sum(float(tensor.real.sum()) for _, tensor in values) / (scale or 1),
        **({"scale": scale} if scale else {}),
        "digest": hexed(combine(*(Field(name, tensor).digest for name, tensor in values))),
        **(_criterion(given[0][1]) if given else {}),
    }
