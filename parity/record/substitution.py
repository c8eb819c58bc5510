"""Puts another run's batch in place of this run's, after checking what this one makes of the same examples."""

from __future__ import annotations

from typing import Any

import torch

from ..trace.format import Record
from .digests import layout
from .fields import leaves, with_leaves
from .luck import describe, same_scale
from .tape import remake


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.numel() != b.numel() or a.shape[:1] != b.shape[:1] or a.is_floating_point() != b.is_floating_point():
        return False
    a, b = a.flatten().double(), b.cpu().flatten().double()
    return bool(((a == b) | (a.isnan() & b.isnan())).all())


def _pair(theirs: dict[str, torch.Tensor], mine: dict[str, torch.Tensor]) -> dict[str, str]:
    """Their name for each of my fields: by name, then by value, then by kind and order."""
    rules = (
        lambda a, b: a == b and not a.replace(".", "").isdigit(),
        lambda a, b: _equal(theirs[a], mine[b]),
        lambda a, b: theirs[a].dtype == mine[b].dtype and theirs[a].shape[1:] == mine[b].shape[1:],
        lambda a, b: theirs[a].dtype == mine[b].dtype and theirs[a].dim() == mine[b].dim(),
        lambda a, b: theirs[a].is_floating_point() == mine[b].is_floating_point(),
    )
    pairs: dict[str, str] = {}
    for rule in rules:
        for name in [name for name in mine if name not in pairs]:
            other = next((other for other in theirs if other not in pairs.values() and rule(other, name)), None)
            if other is not None:
                pairs[name] = other
    return pairs


def _fitted(theirs: torch.Tensor, mine: torch.Tensor) -> torch.Tensor:
    if theirs.dim() and mine.dim() and theirs.shape[1:].numel() == mine.shape[1:].numel():
        theirs = theirs.reshape(len(theirs), *mine.shape[1:])
    return theirs.to(mine.device, mine.dtype)


def substitute(iterator: Any, value: Any, taped: Record, random: bool) -> tuple[Any, Record]:
    """The batch to hand out, in this script's own structure, and what was noticed on the way."""
    remade, theirs = remake(iterator, taped["indices"]), taped["fields"]
    base = value if remade is None else remade
    mine = dict(leaves(base))
    pairs, noticed = _pair(theirs, mine), {}
    if remade is None and (len(pairs) < len(mine) or not mine):
        lacking = [f"{name} ({layout(mine[name])})" for name in mine if name not in pairs] or ["tensors"]
        return value, {"unmatched": f"its batches have {', '.join(lacking)}, which the other run's do not"}
    if remade is not None and random != taped["random"]:
        kinds = ["random" if flag else "the same each time" for flag in (taped["random"], random)]
        noticed["prepared"] = ["preparation of an example", *kinds]
    elif remade is not None:
        agree = same_scale if random else _equal
        for name, other in pairs.items():
            a, b = theirs[other], mine[name]
            if not agree(a, b) or (random and a.is_floating_point() and a.shape[1:].numel() != b.shape[1:].numel()):
                noticed["prepared"] = [f"field {name}", *(f"{layout(tensor)}, {describe(tensor)}" for tensor in (a, b))]
                break
    result: Record = {"replayed": "remade" if remade is not None else "copied", "augmented": random, **noticed}
    return with_leaves(base, {name: _fitted(theirs[other], mine[name]) for name, other in pairs.items()}), result
