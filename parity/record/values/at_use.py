"""Widening for code that only predicts: weights stay narrow, and each is widened when it is used."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..devices import has_float64, where_it_widens
from ..torch_guard import compiling
from ..widening import Widening
from .sums import storage

NARROW = {torch.bfloat16: torch.float64, torch.float16: torch.float64, torch.float32: torch.float64}
NARROW[torch.complex64] = torch.complex128
_VIEWS = (
    *("__get__", "__getitem__", "view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "t"),
    *("transpose", "swapaxes", "permute", "movedim", "expand", "expand_as", "narrow", "select", "as_strided", "detach"),
    *("split", "chunk", "unbind", "tensor_split", "contiguous", "embedding", "index_select", "cpu", "cuda"),
)
"""They do no arithmetic, and their result may share memory with their argument, or be a small part of it."""
_FACTS = (
    *("size", "dim", "ndimension", "numel", "nelement", "stride", "element_size", "get_device", "storage_offset"),
    *("data_ptr", "storage", "untyped_storage", "__len__", "__hash__", "__dir__", "__set__", "__setstate__", "set_"),
    *("requires_grad_", "detach_", "share_memory_", "squeeze_", "unsqueeze_", "t_", "transpose_", "resize_", "zero_"),
    "_has_compatible_shallow_copy_type",
)
_COPIES = (
    *("cat", "concat", "stack", "clone", "repeat", "repeat_interleave", "pin_memory", "__deepcopy__", "__reduce_ex__"),
    *("empty", "zeros", "ones", "rand", "randn", "empty_like", "zeros_like", "ones_like", "empty_strided"),
    *("new_empty", "new_zeros", "new_ones", "normal_", "uniform_", "numpy", "__array__", "_parse_to"),
)
_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16")
_MOST_AT_ONCE = 1 << 21
"""Elements of a matrix that are widened together."""


def writes(name: str) -> bool:
    """Whether the operator of this name changes its first argument."""
    in_place = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__")
    return name in in_place or (name.endswith("_") and not name.endswith("__"))


def holds(dtype: torch.dtype, tensor: torch.Tensor) -> bool:
    """Whether a cast would round nothing."""
    parts = tensor.detach().reshape(-1).split(_MOST_AT_ONCE)
    return all(bool(((part.to(dtype) == part) | part.isnan()).all()) for part in parts)


def _is_narrow(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in NARROW


def _on_the_host(value: Any, names_a_device: bool = False) -> Any:
    """A device with no float64 has its widened run on the host."""
    if isinstance(value, torch.Tensor):
        return where_it_widens(value)
    if type(value) in (list, tuple):
        return type(value)(map(_on_the_host, value))
    device = torch.device(value) if names_a_device and isinstance(value, str) else value
    return torch.device("cpu") if isinstance(device, torch.device) and not has_float64(device) else value


def _askers() -> Iterator[str]:
    """The modules of the innermost frames that are not a mode's."""
    frame: Any = sys._getframe(2)
    for _ in range(4):
        if frame is not None:
            yield str(frame.f_globals.get("__name__"))
            frame = frame.f_back


class Retyped:
    """Gives a tensor a wider type in place, with the views that it shares memory with."""

    def __init__(self, undoable: bool = False) -> None:
        self._bases = WeakIdKeyDictionary()
        self._before: list[tuple[torch.Tensor, torch.Tensor]] | None = [] if undoable else None

    def note_views(self, base: torch.Tensor, result: Any) -> None:
        for view in result if isinstance(result, (tuple, list)) else [result]:
            if _is_narrow(view) and view is not base and storage(view) == storage(base):
                self._bases[view] = self._bases.get(base, base)

    def widen(self, tensor: torch.Tensor, dtype: torch.dtype) -> None:
        base = self._bases.get(tensor, tensor)
        base = base if storage(base) == storage(tensor) else tensor
        views = [view for view, its in self._bases.items() if its is base and storage(view) == storage(base)]
        # Only the base's own stretch: the tensors of a mapped file all lie in one storage.
        start, length = base.storage_offset(), 1 + sum((n - 1) * step for n, step in zip(base.shape, base.stride()))
        with torch.inference_mode(base.is_inference()):
            wide = where_it_widens(base.data.as_strided([length if base.numel() else 0], [1])).to(dtype)
            for each in (base, *views):
                if self._before is not None:
                    self._before.append((each, each.data))
                each.data = wide.as_strided(each.shape, each.stride(), each.storage_offset() - start)

    def undo(self) -> None:
        while self._before:
            tensor, data = self._before.pop()
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = data


class WideningAtUse(Widening):
    """For a call of a model."""

    def __init__(self, retyped: Retyped, in_place: bool = False) -> None:
        """Gradients need weights that are widened `in_place`, and so does code that this mode cannot see into."""
        super().__init__()
        self.retyped, self.in_place = retyped, in_place
        self.weights_as: dict[int, torch.dtype] = {}
        """By storage: a type to round to first."""

    def as_stored(self, values: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        dtype = self.weights_as.get(storage(source)) if self.weights_as else None
        return values.to(dtype) if dtype else values

    def tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype not in NARROW:
            return tensor
        if self.in_place and tensor.is_leaf and storage(tensor):
            rounded = self.as_stored(tensor.data, tensor)
            self.retyped.widen(tensor, NARROW[tensor.dtype])
            tensor.data.copy_(rounded)
            return tensor
        # Detached, or autograd would keep each wide copy of a weight alive.
        values = tensor if self.in_place else tensor.detach()
        return self.as_stored(values, tensor).to(NARROW[tensor.dtype])

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if compiling():
            return super().__torch_function__(function, types, args, kwargs)
        if name in _FACTS or name.startswith(("is_", "register_")) or "distributed" in _home(function):
            return function(*args, **kwargs)
        if name == "__get__" and not isinstance(fact := function(*args), torch.Tensor):
            # torch's recurrent layers refuse an input of another type than their weights.
            checks = isinstance(fact, torch.dtype) and "torch.nn.modules.rnn" in _askers()
            return NARROW.get(fact, fact) if checks else fact
        kept = int(name == "__get__" or writes(name))
        args = (*args[:kept], *(_on_the_host(each, name in ("to", "_parse_to")) for each in args[kept:]))
        kwargs = {key: each if key == "out" else _on_the_host(each, key == "device") for key, each in kwargs.items()}
        source = args[name == "embedding"] if len(args) > (name == "embedding") else None
        if name in _VIEWS and _is_narrow(source) and not self.in_place:
            return self._viewed(source, function(*args, **kwargs))
        return self._computed(function, name, types, args, kwargs)

    def _viewed(self, source: Any, result: Any) -> Any:
        self.retyped.note_views(source, result)
        copied = _is_narrow(result) and storage(result) != storage(source)
        return self.as_stored(result.detach(), source).to(NARROW[result.dtype]) if copied else result

    def _computed(self, function: Any, name: str, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        target: Any = args[0] if args and writes(name) else kwargs.get("out")
        if _is_narrow(target) and storage(target):
            self.retyped.widen(target, NARROW[target.dtype])
        if name in ("linear", "matmul", "__matmul__") and not (kwargs or self.in_place) and _is_large(args[1]):
            return self._in_parts(function, name == "linear", *args)
        try:
            return super().__torch_function__(function, types, args, kwargs)
        except Exception:
            if not _home(function).startswith("torch._ops"):
                raise
        # An extension's kernel may have no float64.
        return function(*(each.float() if _is_wide(each) else each for each in args), **kwargs)

    def _in_parts(self, function: Any, by_rows: bool, x: torch.Tensor, matrix: torch.Tensor, bias: Any = None) -> Any:
        """A language model's head, widened whole, would outweigh all its other weights."""
        axis, x = 0 if by_rows else 1, self.tensor(x)
        result = x.new_empty(*x.shape[:-1], matrix.shape[axis])
        step = max(1, _MOST_AT_ONCE // matrix.shape[1 - axis])
        for number, part in enumerate(matrix.split(step, axis)):
            result[..., number * step : (number + 1) * step] = function(x, self.tensor(part))
        return result if bias is None else result.add_(self.tensor(bias))


def _home(function: Any) -> str:
    return str(getattr(function, "__module__", ""))


def _is_wide(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype is torch.float64


def _is_large(matrix: Any) -> bool:
    return _is_narrow(matrix) and matrix.dim() == 2 and matrix.numel() > _MOST_AT_ONCE


class WideningInSetUp(WideningAtUse):
    """For the rest of a script. What it loads or draws keeps its type, and what it computes is never rounded."""

    def __init__(self, retyped: Retyped) -> None:
        super().__init__(retyped)
        self.paused = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.paused or compiling():
            return function(*args, **(kwargs or {}))
        return super().__torch_function__(function, types, args, kwargs)

    def _viewed(self, source: Any, result: Any) -> Any:
        self.retyped.note_views(source, result)
        return result

    def _computed(self, function: Any, name: str, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        first: Any = args[0] if args else None
        no_data = isinstance(first, torch.Tensor) and not storage(first)
        initialises = _home(function) == "torch.nn.init" or "torch.nn.init" in _askers()
        if (
            name in _COPIES
            or no_data
            or initialises
            or (name == "copy_" and first.dtype == getattr(args[1], "dtype", 0))
        ):
            return function(*args, **kwargs)
        if name in _CASTS and isinstance(first, torch.Tensor):
            result = function(*args, **kwargs)
            rounds = _is_narrow(result) and result.dtype != first.dtype and not holds(result.dtype, first)
            if not (rounds and _is_float(first)):
                return self._exact(first, result)
            self._asked_for(result.dtype)
            return first.to(result.device)
        default = torch.get_default_dtype()
        _SET_DEFAULT(torch.float64)
        try:
            if writes(name) and _is_narrow(first):
                return self._written(function, types, args, kwargs)
            return super()._computed(function, name, types, args, kwargs)
        finally:
            _SET_DEFAULT(default)

    def _exact(self, source: torch.Tensor, result: Any) -> Any:
        """Positions that are cast to bfloat16 would be rounded too."""
        whole_numbers = _is_narrow(result) and not _is_float(source) and not holds(result.dtype, source.double())
        return source.to(result.device, torch.float64) if whole_numbers else result

    def _written(self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        target, wide = args[0], self.tensor(args[0])
        result = Widening.__torch_function__(self, function, types, (wide, *args[1:]), kwargs)
        if not holds(target.dtype, wide):
            single = not wide.is_complex() and holds(torch.float32, wide)
            self.retyped.widen(target, torch.float32 if single else wide.dtype)
        target.data.copy_(wide)
        return target if result is wide else result


_SET_DEFAULT = torch.set_default_dtype


def _is_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
