"""The tensors and Python values inside a batch, a call's arguments or its result, whatever holds them."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from ...trace.format import OTHER_FIELDS, combine, hexed
from .sketches import row_measures
from .summaries import output_rows, stays, unchanged
from .tensors import Later, T, Unreadable, dense, is_plain, layout, of_text, plain, row_digests, widened
from .transfers import later

_MAX_DEPTH = 6
_MAX_LISTED = 12
_SIMPLE = (bool, int, float, str, bytes)


def children(value: Any, depth: int) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, (list, tuple)):
        return enumerate(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    # A plain object of the user's, as a batch or an argument. Deeper ones, such as attention caches, are not data.
    if depth == 0 and not callable(value):
        return [(name, item) for name, item in getattr(value, "__dict__", {}).items() if torch.is_tensor(item)]
    return ()


def leaves(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path or "0", value
    elif depth < _MAX_DEPTH:
        for key, child in children(value, depth):
            yield from leaves(child, f"{path}.{key}" if path else str(key), depth + 1)


def argument_leaves(args: Any, kwargs: dict[str, Any]) -> list[tuple[str, torch.Tensor]]:
    """Named by the argument's place or keyword."""
    return [leaf for key, value in (*enumerate(args), *kwargs.items()) for leaf in leaves(value, str(key))]


def with_leaves(value: Any, new: Mapping[str, torch.Tensor], path: str = "", depth: int = 0) -> Any:
    """A copy of `value`, with the tensors that `leaves` would name replaced from `new`."""
    if isinstance(value, torch.Tensor):
        return new.get(path or "0", value)
    inside = children(value, depth) if depth < _MAX_DEPTH else ()
    changed = {key: with_leaves(item, new, f"{path}.{key}" if path else str(key), depth + 1) for key, item in inside}
    if not changed:
        return value
    if isinstance(value, (list, tuple)):
        return type(value)(*changed.values()) if hasattr(value, "_fields") else type(value)(changed.values())
    result = copy.copy(value)
    for key, item in changed.items():
        if isinstance(value, Mapping):
            result[key] = item
        else:
            # A dataclass may be frozen.
            object.__setattr__(result, key, item)
    return result


class FieldDigest:
    """What is kept of one dense tensor: its layout and a digest for each row. Reading those may wait for a device."""

    def __init__(self, name: str, tensor: torch.Tensor, measure: bool = False, output: bool = False) -> None:
        """An `output` in half precision counts as fp32."""
        self.name, self.layout, self.scalar = name, layout(tensor), tensor.dim() == 0
        if output and tensor.dtype in (torch.float16, torch.bfloat16):
            self.layout = "float32[" + self.layout.partition("[")[2]
        self.elements, self.floating = tensor.numel(), tensor.is_floating_point()
        self._rows = output_rows(tensor) if output else later(tensor, row_digests)
        self._measures = row_measures(tensor) if measure and self.floating else None

    @functools.cached_property
    def rows(self) -> list[int]:
        return self._rows()

    @functools.cached_property
    def digest(self) -> int:
        return combine(*self.rows)

    @property
    def measures(self) -> list[list[float]] | None:
        return self._measures() if self._measures else None


def as_an_output(field: FieldDigest, tensor: torch.Tensor) -> Later[int]:
    """The digest that an input would have had, had a model made it."""
    if not stays(tensor):
        return lambda: field.digest
    rows = output_rows(tensor, unchanged)
    return lambda: combine(*rows())


def readable(named: Iterable[tuple[T, torch.Tensor]], widen: bool = False) -> list[tuple[T, torch.Tensor]]:
    """As plain tensors."""
    return [(name, widened(plain(each)) if widen else plain(each)) for name, each in strided(named)]


def strided(named: Iterable[tuple[T, torch.Tensor]]) -> list[tuple[T, torch.Tensor]]:
    """As dense tensors, which takes no copy of a model's logits."""
    result = []
    for name, tensor in named:
        if not tensor.requires_grad and is_plain(tensor):
            result.append((name, tensor))
            continue
        with contextlib.suppress(Unreadable):
            result.append((name, dense(tensor)))
    return result


def listed(fields: list[FieldDigest]) -> list[list[str]]:
    """Fields as [name, layout, digest], with a long list's tail folded into one entry."""
    entries = [[field.name, field.layout, hexed(field.digest)] for field in fields[:_MAX_LISTED]]
    if rest := fields[_MAX_LISTED:]:
        entries.append([OTHER_FIELDS, f"tensors[{len(rest)}]", hexed(combine(*(field.digest for field in rest)))])
    return entries


def _simple(value: Any, depth: int = 0) -> Any:
    """Without whatever would print with its address."""
    if hasattr(value, "__array_interface__") and hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, _SIMPLE):
        return value
    if depth < _MAX_DEPTH and isinstance(value, (list, tuple)):
        return [_simple(item, depth + 1) for item in value]
    if depth < _MAX_DEPTH and isinstance(value, (set, frozenset)):
        return sorted(repr(_simple(item, depth + 1)) for item in value)
    return {str(key): _simple(item, depth + 1) for key, item in children(value, depth)} if depth < _MAX_DEPTH else None


def _as_tensor(value: Any) -> torch.Tensor:
    value = _simple(value)
    with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
        tensor = torch.tensor(value, device="cpu")
        if tensor.numel():  # torch takes a ragged list that starts with an empty row for an empty one.
            return torch.tensor(value, dtype=torch.float64, device="cpu") if tensor.is_floating_point() else tensor
    digests = [of_text(item) >> 1 for item in value] if isinstance(value, list) else of_text(value) >> 1
    return torch.tensor(digests, dtype=torch.int64, device="cpu")


def python_values(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """Numbers, text, NumPy arrays and lists of those, as tensors."""
    if isinstance(value, torch.Tensor) or depth > _MAX_DEPTH:
        return
    whole = isinstance(value, (*_SIMPLE, set)) or hasattr(value, "__array_interface__")
    if whole or (isinstance(value, list) and value and next(leaves(value), None) is None):
        yield path or "0", _as_tensor(value)
        return
    plain_object = depth == 0 and not isinstance(value, Mapping) and not callable(value) and hasattr(value, "__dict__")
    for key, child in vars(value).items() if plain_object else children(value, depth):
        yield from python_values(child, f"{path}.{key}" if path else str(key), depth + 1)
