"""Switches dropout off, since its masks cannot match across shapes or kernels, and notes what it would have done."""

from __future__ import annotations

import os
from collections import Counter
from typing import Any

import torch

from .. import context
from ..torch_guard import compiling, in_backward, stand_in_for

_FUNCTIONS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


class Dropped:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.compiled: set[str] = set()
        """Seen only once, while being compiled."""
        self.training, self.off = False, True
        self.in_this_call: bool | str = False
        """The first line that would have dropped, where that is known."""

    def calling(self, model: torch.nn.Module) -> None:
        self.training, self.in_this_call = torch.is_grad_enabled(), False
        for inner in model.modules():
            # Its dropout is inside one fused kernel, which calls none of the functions below.
            if isinstance(inner, torch.nn.RNNBase):
                rate = vars(inner).setdefault("_parity_dropout", inner.dropout)
                inner.dropout = 0.0
                if inner.training and inner.num_layers > 1:
                    _note("dropout", rate, False, inner.num_layers - 1)

    def take(self) -> dict[str, int]:
        """How often each rate has been used since the last time, or 0 where that is not known."""
        counts, self.counts = self.counts, Counter()
        return dict.fromkeys({*counts, *self.compiled}, 0) if self.compiled else dict(counts)


DROPPED = Dropped()


def _note(kind: str, rate: float, compiling: bool, times: int = 1) -> bool:
    name = f"{rate:.6g}" if kind == "dropout" else f"{rate:.6g} ({kind})"
    DROPPED.in_this_call = DROPPED.in_this_call or (bool(rate) and (compiling or context.where() or True))
    if rate and compiling:
        DROPPED.compiled.add(name)
    elif rate and (DROPPED.training or torch.is_grad_enabled()) and not in_backward():
        DROPPED.counts[name] += times
    return True


_note._dynamo_marked_constant = True  # type: ignore[attr-defined] # The compiler calls it, and does not trace it.


def _replace(owner: Any, name: str, original: Any, wrapper: Any) -> None:
    wrapper.__prepare_scriptable__ = lambda: original
    stand_in_for(original, wrapper)
    setattr(owner, name, wrapper)


def switch_off_dropout() -> None:
    functional = torch.nn.functional
    # Or the compiler would store a graph without dropout under the key of the user's own.
    os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"

    def without(name: str) -> None:
        original = getattr(functional, name)

        def dropout(
            input: torch.Tensor, p: float = 0.5, training: bool = "alpha" not in name, inplace: bool = False
        ) -> Any:
            if not DROPPED.off:
                return original(input, p, training, inplace)
            if training:
                _note(name, p, compiling())
            return original(input, 0.0, False, inplace)

        _replace(functional, name, original, dropout)

    for name in _FUNCTIONS:
        without(name)

    def without_in_the_kernel(name: str) -> None:
        """What the functions above call, by another path. A script or a fused layer may call it itself."""
        original = getattr(torch, name)

        def dropout(input: torch.Tensor, p: float, train: bool | None) -> Any:
            if DROPPED.off and train is not False:
                _note("dropout", p, compiling())
            return original(input, 0.0, False) if DROPPED.off else original(input, p, train)

        _replace(torch, name, original, dropout)

    for name in ("dropout", "dropout_", "native_dropout"):
        without_in_the_kernel(name)
    attend = functional.scaled_dot_product_attention

    def attention(
        query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0.0, *args: Any, **kwargs: Any
    ) -> Any:
        _note("dropout", dropout_p, compiling())
        return attend(query, key, value, attn_mask, 0.0 if DROPPED.off else dropout_p, *args, **kwargs)

    _replace(functional, "scaled_dot_product_attention", attend, attention)
