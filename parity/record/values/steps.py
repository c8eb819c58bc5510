"""The steps inside torch's fused operators, so that a side which writes them out can be followed through them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

_MOST_SCORES = 1 << 22
Step = tuple[torch.Tensor, str, tuple[str, ...]]
"""A value, its name, and the arguments and earlier steps that it is made from."""


def _attention(given: dict[str, Any]) -> Iterator[Step]:
    query, key, mask = given["query"].double(), given["key"].double(), given.get("attn_mask")
    if query.numel() // query.shape[-1] * key.shape[-2] > _MOST_SCORES:
        return
    if given.get("enable_gqa"):
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scale = query.shape[-1] ** -0.5 if given.get("scale") is None else given["scale"]
    yield query * scale, "scaled query", ("query",)
    yield (scores := query @ key.mT), "scores", ("query", "key")
    yield (scores := scores * scale), "scores", ("scores",)
    if given.get("is_causal"):
        yield (mask := torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()), "attn_mask", ()
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype is torch.bool else scores + mask
        yield scores, "scores", ("scores", "attn_mask")
    yield scores.softmax(-1), "result", ("scores",)


def _norm(given: dict[str, Any], centres: bool) -> Iterator[Step]:
    x = given["input"].double()
    if centres:
        yield (x := x - x.mean(-1, keepdim=True)), "centred", ("input",)
    yield (variance := x.square().mean(-1, keepdim=True)), "variance", ("input",)
    if given.get("eps") is not None:
        yield x * (variance + given["eps"]).rsqrt(), "normal", ("input",)


def steps_inside(name: str, arguments: dict[str, Any]) -> Iterator[Step]:
    """One that is named `result` goes into the operator's result, in the place of the arguments that were used."""
    given = {key: each.detach() if isinstance(each, torch.Tensor) else each for key, each in arguments.items()}
    if name == "scaled_dot_product_attention" and {"query", "key"} <= given.keys():
        yield from _attention(given)
    elif name in ("layer_norm", "rms_norm") and "input" in given:
        yield from _norm(given, centres=name == "layer_norm")
