"""The tensors inside whatever a script saves, at any depth."""

from __future__ import annotations

import re
import types
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ...trace.format import Record, hexed, rounded
from ..digest.digests import Unreadable, combine, layout, plain, summarise

_MAX_TENSORS = 20_000
_NO_INSIDE = (str, bytes, int, float, type(None), type, types.ModuleType, types.FunctionType, types.MethodType)
_RANDOM_STATE = re.compile(r"rng|random|seed|generator", re.I)


def _inside(value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, torch.nn.Module):
        rest = [item for item in vars(value).items() if not item[0].startswith("_")]
        packed = value.state_dict().items() if "_packed_params" in vars(value) else ()
        return [*value._parameters.items(), *value._buffers.items(), *value._modules.items(), *rest, *packed]
    if isinstance(value, Mapping):
        items = dict(value)
        if isinstance(items.get("state"), Mapping) and "param_groups" in items:
            # An optimizer numbers its parameters in whatever order it was given them.
            return [("state.*", slots) for slots in items.pop("state").values()] + list(items.items())
        return [(str(key) if isinstance(key, (str, int)) else "*", item) for key, item in items.items()]
    if isinstance(value, (list, tuple, deque)):
        return [(str(place), item) for place, item in enumerate(value)]
    if isinstance(value, (set, frozenset)):
        return [("*", item) for item in value]
    slots = (name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()))
    return [*getattr(value, "__dict__", {}).items(), *((name, getattr(value, name, None)) for name in slots)]


def _is_random_state(name: str, tensor: torch.Tensor) -> bool:
    """It matters only through what is drawn from it, which is compared where it is drawn."""
    if tensor.dtype != torch.uint8 or tensor.dim() != 1:
        return False
    return len(tensor) == len(torch.get_rng_state()) or bool(_RANDOM_STATE.search(name))


def _tensors(root: Any) -> Iterable[tuple[str, torch.Tensor]]:
    waiting, seen = [("", root)], {}
    while waiting:
        name, value = waiting.pop()
        if isinstance(value, torch.Tensor):
            if not _is_random_state(name, value):
                yield name or "the tensor", value
        elif not isinstance(value, _NO_INSIDE) and id(value) not in seen:
            seen[id(value)] = value  # Kept, so that its id is not used again.
            inside = [(key, item) for key, item in _inside(value) if not isinstance(item, _NO_INSIDE)]
            waiting += [(f"{name}.{key}"[-200:] if name else key[:200], item) for key, item in reversed(inside)]


def describe_saved(value: Any) -> Record:
    rows: list[list[Any]] = []
    unread = rest = 0
    for name, tensor in _tensors(value):
        try:
            tensor = plain(tensor)
        except Unreadable:
            unread += 1
            continue
        digest, sketch = summarise([tensor])[0]
        if len(rows) < _MAX_TENSORS:
            rows.append([name, layout(tensor), hexed(digest), rounded(sketch)])
        else:
            rest = combine(rest, digest)
    if rest:
        rows.append(["the rest", "tensors[]", hexed(rest), [0.0] * 4])
    return {"tensors": rows, "unread": unread}
