"""Each value that an operator makes, with its sums, its parents and its line, and later its gradient.

It holds source lines and arguments, so it goes to a scratch folder and never into a trace.
"""

from __future__ import annotations

import functools
import inspect
import math
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ...trace.format import Record
from .. import context
from ..digest.fields import leaves
from ..guard import Hook
from ..torch_guard import TorchGuard, compiling, in_backward
from .at_use import WideningAtUse, holds, writes
from .batch import Batch
from .lines import LastWriters, arguments_of, here, line_at, operator_name, settings_of
from .steps import steps_inside
from .sums import along_axes, as_a_mask, epsilon, real, storage, sums, unmasked

_MOST_VALUES, _MOST_ROWS, _MOST_ROWS_OF_A_TOKEN = 30_000, 2048, 8
_MOST_POOLED, _MOST_MEASURED = 1 << 24, 1 << 18
_BY_THE_FIRST = ("to", "type_as", "view_as", "reshape_as", "expand_as")
"""Their other tensor gives only a shape or a type."""
_PLACE = ("name", "line", "via", "caller", "module", "hook")
_HANDS_OUT = ("data_ptr", "numpy", "__array__", "__dlpack__", "tolist")
_NOT_OPERATORS = ("grad", "_base", "_grad", "backward", "__set__", "requires_grad_", "retain_grad", "__deepcopy__")


def sampled(tensor: torch.Tensor) -> torch.Tensor:
    """From all over it, as a table's first row may be padding."""
    values = real(tensor)
    return (values[:: 1 + len(values) // 16] if values.dim() > 1 else values).reshape(-1)[: 1 << 16]


def stored_epsilon(tensor: torch.Tensor) -> float:
    """Of the narrowest type that holds a sample of its values."""
    sample = sampled(tensor)
    narrow = (torch.bfloat16, torch.float16, torch.float32) if sample.is_floating_point() else ()
    return next((epsilon(dtype) for dtype in narrow if holds(dtype, sample)), 0.0)


class Tracer(TorchFunctionMode):
    def __init__(self, guard: TorchGuard, writers: LastWriters, widening: WideningAtUse | None) -> None:
        super().__init__()
        self.guard, self.writers, self.widening = guard, writers, widening
        self.on = self.gradients = False
        self.values: list[Record] = []
        self.sources: dict[int, torch.Tensor] = {}
        """With `gradients`: the inputs and weights, by their values' numbers."""
        self.names = WeakIdKeyDictionary()
        """Of modules, parameters and buffers."""
        self._makers, self._hooked = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._written: dict[int, int] = {}
        """By storage: the last value that was written to it in place."""
        self._unused: list[int] = []
        self._batch: Batch | None = None
        self._call = -1
        self._followed: list[int] = []

    def begin(self, call: int, batch: Batch, followed: list[int]) -> None:
        """`followed` are the tokens that get sums of their own. They hold for the loss too, until the next call."""
        self._call, self._batch, self._followed, self._unused = call, batch, followed, []
        for name, tensor in batch.inputs:
            varies = tensor is batch.data or (tensor.is_floating_point() and "mask" not in name)
            known = [self.number(tensor)] if tensor in self._makers else []
            self._add(tensor, {"name": name, "kind": "input", "varies": varies, "moves": True, "parents": known})

    def mark(self, role: str, result: Any) -> None:
        """As an output, or as a loss."""
        for _, tensor in leaves(result):
            if storage(tensor):
                self.values[self.number(tensor)][role] = True

    # Values

    def _by_token(self, tensor: torch.Tensor, batch: Batch | None, followed: list[int]) -> torch.Tensor | None:
        if batch is None or not followed:
            return None
        grid, places = batch.by_token(tensor), torch.tensor(followed, device=tensor.device)
        if grid is not None:
            return grid[places // batch.length, places % batch.length]
        # What is pooled over an example counts for each of its tokens.
        pooled = tensor.shape[:1] == (batch.examples,) and tensor[0].numel() * len(followed) <= _MOST_POOLED
        return tensor[places // batch.length] if pooled else None

    def _measure(self, tensor: torch.Tensor, varies: bool) -> Record:
        values = real(tensor)
        tokens = self._by_token(values, self._batch, self._followed) if varies else None
        measured = tokens if tokens is not None and values.numel() > _MOST_MEASURED else values
        measured = measured if varies or values.numel() > _MOST_MEASURED else as_a_mask(values)
        record: Record = {"shape": list(tensor.shape), "whole": sums(measured.reshape(1, -1))[0]}
        record.update(floating=values.is_floating_point(), epsilon=epsilon(tensor.dtype))
        if not varies:
            return record
        record["nan"] = bool(measured.isnan().any())
        if tokens is not None:
            record.update(size=tokens[0].numel(), tokens=sums(tokens.reshape(len(tokens), -1)))
        rows = values if tokens is None else tokens
        count = math.prod(rows.shape[:-1]) if rows.dim() > 1 and rows.numel() else 0
        if 0 < count <= (_MOST_ROWS if tokens is None else _MOST_ROWS_OF_A_TOKEN * max(len(tokens), 40)):
            record["rows"] = unmasked(rows.double()).abs().sum(-1).flatten().tolist()
        return record

    def _add(self, tensor: torch.Tensor, record: Record) -> int:
        parents = record.setdefault("parents", [])
        record.setdefault("varies", any(self.values[parent]["varies"] for parent in parents))
        first = self.values[parents[0]] if parents else {}
        if record.get("view") and not record["varies"] and tensor.numel() == math.prod(first["shape"]) > _MOST_MEASURED:
            record.update({key: first[key] for key in ("whole", "floating", "epsilon")}, shape=list(tensor.shape))
        else:
            record.update(self._measure(tensor, record["varies"]))
        record["call"] = self._call
        number = self._makers[tensor] = len(self.values)
        self._unused = [each for each in self._unused[-8:] if each not in parents] + [number] * record["varies"]
        self.values.append(record)
        if self.gradients and record.get("kind") in ("input", "weight", "stored") and tensor.is_leaf:
            self.sources[number] = tensor
        return number

    def _found(self, tensor: torch.Tensor) -> int:
        """A tensor that no operator was seen to make: it was there before, or other code than torch's made it."""
        name, writers = self.names.get(tensor), self.writers.of(tensor)
        weight = isinstance(tensor, torch.nn.Parameter)
        if self._may_be_a_result(tensor) and not (name or writers or weight):
            return self._opaque(tensor)
        record = {"name": name or "", "kind": "weight" if weight else "stored", "writers": writers, "moves": True}
        values = self.widening.as_stored(tensor, tensor) if self.widening else tensor
        record.update(axes=along_axes(values) if values.numel() else [], stored_epsilon=stored_epsilon(values))
        return self._add(tensor, record)

    def _may_be_a_result(self, tensor: torch.Tensor) -> bool:
        """Of a kernel, for this batch. FSDP fills its buffers of weights in the same ways."""
        fits = self._batch is not None and tensor.dim() > 1 and self._batch.by_token(tensor) is not None
        return fits and bool(self._unused) and tensor.is_floating_point()

    def _opaque(self, tensor: torch.Tensor, place: Record | None = None) -> int:
        last = self.values[self._unused[-1]] if self._unused else {}
        record = {"name": "code that Parity cannot see into", "kind": "opaque", "parents": list(self._unused)}
        return self._add(tensor, record | (place or last.get("handed_out") or here()))

    def number(self, tensor: torch.Tensor) -> int:
        """Of the value that it holds now."""
        number: int | None = self._makers.get(tensor)
        written = self._written.get(storage(tensor), -1)
        if number is None:
            number = self._found(tensor)
        elif written > number:  # Through a view.
            number = self._add(tensor, self._like(written) | {"parents": [number, written], "moves": True})
        elif self.values[number].get("empty") and self._may_be_a_result(tensor):  # Filled through its address.
            number = self._opaque(tensor, {key: self.values[number].get(key) for key in ("line", "via")})
        if self.gradients and tensor.requires_grad:
            number = self._watch_gradient(tensor, number)
        return number

    def _like(self, number: int) -> Record:
        return {key: value for key, value in self.values[number].items() if key in _PLACE}

    # Gradients

    def _watch_gradient(self, tensor: torch.Tensor, number: int) -> int:
        """At its first use, as only then does the result of an autograd function show whose it is."""
        if self._hooked.get(tensor) == number:
            return number
        if function := getattr(tensor.grad_fn, "_forward_cls", None):
            record = self._like(number) | {"name": function.__name__, "parents": [number], "moves": True}
            number = self._add(tensor, record | {"own_backward": _last_line(function.backward)})
        self._hooked[tensor] = number
        if hook := _users_hook(tensor, "_backward_hooks", "_post_accumulate_grad_hooks"):
            self.values[number]["hook"] = hook
        if not tensor.is_leaf or self.values[number]["varies"]:
            reached = functools.partial(self._reached, self.values[number], self._batch, self._followed)
            tensor.register_hook(lambda gradient: self.guard.run(reached, gradient))
        return number

    def _reached(self, record: Record, batch: Batch | None, followed: list[int], gradient: Any) -> None:
        tokens = self._by_token(real(gradient), batch, followed) if gradient is not None and storage(gradient) else None
        if tokens is not None and record["varies"]:
            record["gradient"] = sums(tokens.reshape(len(tokens), -1), output=not tokens.isfinite().all())

    # Operators

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if compiling() or not self.on or len(self.values) > _MOST_VALUES or in_backward():
            return function(*args, **(kwargs or {}))
        name = operator_name(function)
        is_a_fact = function.__name__ == "__get__" and name not in ("data", "T", "mT", "H", "mH", "real", "imag")
        if is_a_fact or name in _NOT_OPERATORS or name in ("size", "dim", "numel", "stride"):
            return function(*args, **(kwargs or {}))
        return self.guard.call(functools.partial(self._operator, function, name), function, args, kwargs or {})

    def _operator(self, function: Any, name: str, /, *args: Any, **kwargs: Any) -> Hook:
        arguments = arguments_of(function, args, kwargs)
        given = [leaf for key, value in arguments.items() if key != "out" for leaf in leaves(value, key, 1)]
        given = [(key, tensor) for key, tensor in given if storage(tensor)]
        if name.endswith("_like") or name.startswith("new_"):
            given = []
        elif name in _BY_THE_FIRST:
            given = given[:1]
        if given and writes(name) and (number := self._makers.get(given[0][1])) is not None:
            self.values[number]["empty"] = False
        parents = [self.number(tensor) for _, tensor in given if not self._still_empty(tensor, name)]
        tracked = self.gradients and any(tensor.requires_grad for _, tensor in given)
        result = yield
        if name in _HANDS_OUT and parents:
            self.values[parents[0]]["handed_out"] = here()
            self._unused += parents[:1] * self.values[parents[0]]["varies"]
        if name == "register_hook" and parents:
            self.values[parents[0]]["hook"] = _users_hook(args[0], "_backward_hooks")
        made = [tensor for _, tensor in leaves(args[0] if name == "__setitem__" else result, "", 1)]
        record: Record = {"name": name.strip("_"), "parents": parents, "settings": settings_of(name, arguments)}
        record.update(here() | self._module() if made else {}, empty="empty" in name)
        if str(getattr(function, "__module__", "")).startswith("torch._ops.") and ".aten" not in function.__module__:
            record["kind"] = "opaque"
        if len(parents) == len(given) and all(map(storage, made)):
            self._add_steps(record, arguments, {key: number for (key, _), number in zip(given, parents)})
        for tensor in filter(storage, made):
            view = not writes(name) and any(storage(tensor) == storage(each) for _, each in given)
            value = self.values[self._add(tensor, record | {"view": view and bool(parents)})]
            value["moves"] = view or _only_moves(value, [self.values[parent] for parent in parents], name)
            value["cut"] = tracked and value["floating"] and not tensor.requires_grad
            if writes(name):
                self._written[storage(tensor)] = len(self.values) - 1

    def _add_steps(self, record: Record, arguments: dict[str, Any], numbers: dict[str, int]) -> None:
        used: set[str] = set()
        for step, name, sources in steps_inside(record["name"], arguments):
            numbers[name] = self._add(step, record | {"parents": [numbers[each] for each in sources], "inside": True})
            used.update(sources)
        if "result" in numbers:
            rest = (numbers[name] for name in arguments if name in numbers and name not in used)
            record["parents"] = [numbers["result"], *rest]

    def _still_empty(self, tensor: torch.Tensor, name: str) -> bool:
        number = self._makers.get(tensor)
        return name in _HANDS_OUT and number is not None and bool(self.values[number].get("empty"))

    def _module(self) -> Record:
        methods = (frame for frame in context.frames() if frame.f_code.co_name == "forward")
        module = next((frame.f_locals.get("self") for frame in methods), None)
        if not isinstance(module, torch.nn.Module):
            return {}
        return {"module": self.names.get(module), "hook": _users_hook(module, "_backward_hooks", "_backward_pre_hooks")}


def _only_moves(value: Record, parents: list[Record], name: str) -> bool:
    """Whether it holds its parents' numbers, in whatever order and however often."""
    if name in ("__getitem__", "index_select", "gather") and parents:
        return bool(parents[0]["varies"])
    signed, size = value["whole"][1], value["whole"][0]
    total, total_signed = (sum(each["whole"][n] for each in parents) for n in (0, 1))
    times = max(1, round(size / total)) if total and name.startswith(("repeat", "reshape", "contiguous", "tile")) else 1
    return abs(size - times * total) + abs(signed - times * total_signed) <= 1e-13 * size


def _users_hook(owner: Any, *kinds: str) -> list[str] | None:
    """Where the first of a tensor's or a module's hooks of those kinds returns. A framework's own are left out."""
    hooks = (getattr(each, "func", each) for kind in kinds for each in (getattr(owner, kind, None) or {}).values())
    own = (each for each in hooks if hasattr(each, "__code__") and context.is_a_users_file(each.__code__.co_filename))
    return next(map(_last_line, own), None)


def _last_line(function: Any) -> list[str] | None:
    """Where a function returns."""
    try:
        function = inspect.unwrap(function)
        lines, first = inspect.getsourcelines(function)
    except (OSError, TypeError):
        return None
    return line_at(function.__code__.co_filename, first + len(lines) - 1)
