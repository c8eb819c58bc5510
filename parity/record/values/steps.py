"""The steps inside torch's fused operators, so that a side which writes them out can be followed through them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

_MOST_SCORES = 1 << 22


def _attention(given: dict[str, Any]) -> Iterator[torch.Tensor]:
    query, key, mask = given["query"].double(), given["key"].double(), given.get("attn_mask")
    if query.numel() // query.shape[-1] * key.shape[-2] > _MOST_SCORES:
        return
    if given.get("enable_gqa"):
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scale = query.shape[-1] ** -0.5 if given.get("scale") is None else given["scale"]
    yield query * scale
    yield (scores := query @ key.mT)
    yield (scores := scores * scale)
    if given.get("is_causal"):
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is not None:
        yield (scores := scores.masked_fill(~mask, -torch.inf) if mask.dtype is torch.bool else scores + mask)
    yield scores.softmax(-1)


def _norm(given: dict[str, Any], centres: bool) -> Iterator[torch.Tensor]:
    x = given["input"].double()
    if centres:
        yield (x := x - x.mean(-1, keepdim=True))
    yield (variance := x.square().mean(-1, keepdim=True))
    if given.get("eps") is not None:
        yield x * (variance + given["eps"]).rsqrt()


def steps_inside(name: str, arguments: dict[str, Any]) -> Iterator[torch.Tensor]:
    given = {key: each.detach() if isinstance(each, torch.Tensor) else each for key, each in arguments.items()}
    if name == "scaled_dot_product_attention" and {"query", "key"} <= given.keys():
        yield from _attention(given)
    elif name in ("layer_norm", "rms_norm") and "input" in given:
        yield from _norm(given, centres=name == "layer_norm")
