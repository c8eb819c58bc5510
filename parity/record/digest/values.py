"""The Python values inside a call's arguments or result, as tensors: numbers, text, NumPy arrays and lists of those."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .digests import of_text
from .fields import MAX_DEPTH, children, leaves

_SIMPLE = (bool, int, float, str, bytes)


def _simple(value: Any, depth: int = 0) -> Any:
    """Without whatever would print with its address."""
    if hasattr(value, "__array_interface__") and hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, _SIMPLE):
        return value
    if depth < MAX_DEPTH and isinstance(value, (list, tuple)):
        return [_simple(item, depth + 1) for item in value]
    if depth < MAX_DEPTH and isinstance(value, (set, frozenset)):
        return sorted(repr(_simple(item, depth + 1)) for item in value)
    return {str(key): _simple(item, depth + 1) for key, item in children(value, depth)} if depth < MAX_DEPTH else None


def _as_tensor(value: Any) -> torch.Tensor:
    value = _simple(value)
    with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
        tensor = torch.tensor(value, device="cpu")
        if tensor.numel():  # torch takes a ragged list that starts with an empty row for an empty one.
            return torch.tensor(value, dtype=torch.float64, device="cpu") if tensor.is_floating_point() else tensor
    digests = [of_text(item) >> 1 for item in value] if isinstance(value, list) else of_text(value) >> 1
    return torch.tensor(digests, dtype=torch.int64, device="cpu")


def values(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor) or depth > MAX_DEPTH:
        return
    whole = isinstance(value, (*_SIMPLE, set)) or hasattr(value, "__array_interface__")
    if whole or (isinstance(value, list) and value and next(leaves(value), None) is None):
        yield path or "0", _as_tensor(value)
        return
    plain_object = depth == 0 and not isinstance(value, Mapping) and not callable(value) and hasattr(value, "__dict__")
    for key, child in vars(value).items() if plain_object else children(value, depth):
        yield from values(child, f"{path}.{key}" if path else str(key), depth + 1)
