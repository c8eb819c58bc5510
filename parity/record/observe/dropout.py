"""Dropout that stays on in eval mode, as `F.dropout` and attention's `dropout_p` do unless they are told otherwise."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from .calls import Call
from .randomness import drawn_since, torch_states


def _may_be_compiled() -> bool:
    """Dynamo would compile a profile function too."""
    return bool(getattr(sys.modules.get("torch._dynamo.utils"), "counters", {}).get("frames"))


class _Profile:
    """A torch function mode would switch attention's fast path off, and change the numbers."""

    def __init__(self) -> None:
        self.drops = False
        self._before: list[torch.Tensor] = []

    def __call__(self, frame: Any, event: str, function: Any) -> None:
        name = getattr(function, "__name__", "") if event in ("c_call", "c_return") else ""
        if "dropout" in name or name == "scaled_dot_product_attention":
            self.drops = self.drops or (event == "c_return" and drawn_since(self._before))
            self._before = torch_states()


@contextlib.contextmanager
def looking_for_dropout(call: Call) -> Iterator[None]:
    """Once a model has drawn in eval mode, its next call is profiled, since it may sample on purpose, as a VAE does."""
    model = call.model
    if call.grad or call.training or not model.trained_on or model.drops_in_eval is False:
        yield
        return
    before, profile = torch_states(), _Profile()
    profiles = model.draws_in_eval and model.drops_in_eval is None and not (sys.getprofile() or _may_be_compiled())
    if profiles:
        sys.setprofile(profile)
    try:
        yield
    finally:
        if profiles:
            sys.setprofile(None)
    if drawn_since(before):
        call.drew = model.draws_in_eval = True
        model.drops_in_eval = profile.drops if profiles else model.drops_in_eval
