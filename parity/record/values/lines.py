"""Where an operator was called, with which arguments, and who last wrote a tensor."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import linecache
import os
import re
from itertools import takewhile
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...trace.format import Record
from .. import context
from ..digest.fields import leaves
from ..torch_guard import TorchGuard, compiling
from .at_use import writes
from .sums import storage

_UNSAID = ("dtype", "device", "inplace", "out", "layout", "non_blocking", "copy", "memory_format", "requires_grad")
_IN_PROCESS = os.path.join(os.path.dirname(__file__), "in_process.py")
"""The frames beyond it are the test's, and not the model's."""
_MOST_WRITERS = 8
_NAME = re.compile(r"[-\w.{}]{2,200}")
_KEEP_THE_WRITER = ("to", "cuda", "cpu", "clone", "contiguous", "float", "half", "bfloat16", "double", "type_as")


def line_at(path: str, number: int) -> list[str]:
    return [f"{context.file_of(path)}{number}", linecache.getline(path, number).strip()[:200]]


def line(frame: Any) -> list[str]:
    return line_at(frame.f_code.co_filename, frame.f_lineno)


def here() -> Record:
    """The line that called torch, and the user's call of it if that lies in a library or in a helper."""
    frame = context.caller()
    if frame is None:
        return {}
    inside = takewhile(lambda each: not each.f_code.co_filename.endswith(_IN_PROCESS), context.frames())
    outer = (each for each in inside if each is not frame and context.is_the_users(each))
    in_forward = context.is_the_users(frame) and frame.f_code.co_name == "forward"
    caller = next(map(line, outer), None)
    via = None if in_forward else caller
    return {"line": line(frame), "via": via, "caller": caller, "in_library": not context.is_the_users(frame)}


def literals_in(path: str) -> list[Any]:
    """Each line of a file that has floats or short strings, with those. An f-string gives its fixed parts."""
    found: dict[int, list[Any]] = {}
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(path)))):
            if isinstance(node, ast.Constant) and type(node.value) in (str, float) and _NAME.fullmatch(str(node.value)):
                found.setdefault(node.lineno, []).append(node.value)
    return [[line_at(path, number), literals] for number, literals in sorted(found.items())]


def operator_name(function: Any) -> str:
    name = getattr(function, "__name__", "")
    # Reading a property, such as `x.T`, comes as a call of its descriptor.
    return getattr(function.__self__, "__name__", "") if name == "__get__" else name


@functools.lru_cache(maxsize=512)
def _signature(function: Any, count: int) -> tuple[list[str], dict[str, Any]]:
    """The names of its arguments, and their defaults. A built-in function has them only in its schema."""
    name = operator_name(function)
    if inspect.isfunction(inspect.unwrap(function)) and not name.startswith("__"):
        parameters = inspect.signature(function).parameters.values()
        return [each.name for each in parameters], {e.name: e.default for e in parameters if e.default is not e.empty}
    with contextlib.suppress(AttributeError, RuntimeError):
        packet = getattr(torch.ops.aten, name)
        for overload in sorted(packet.overloads(), key=lambda each: each not in ("default", "Tensor")):
            schema = getattr(packet, overload)._schema
            arguments = schema.arguments
            if "Tensor" in str(schema).partition("->")[2] and sum(not each.kwarg_only for each in arguments) >= count:
                defaults = {each.name: each.default_value for each in arguments if each.has_default_value()}
                return [each.name for each in arguments], defaults
    return [], {}


def arguments_of(function: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """By name, and with the defaults, so that two ways to write one call read alike."""
    names, defaults = _signature(function, len(args))
    given = dict(zip([*names, *(f"argument {place + 1}" for place in range(len(names), len(args)))], args))
    return {**given, **{name: value for name, value in defaults.items() if name not in given}, **kwargs}


def settings_of(name: str, arguments: dict[str, Any]) -> Record:
    first = next((each for each in arguments.values() if isinstance(each, torch.Tensor)), None)
    found: Record = {}
    for key, value in arguments.items():
        if isinstance(value, (tuple, list)) and 0 < len(value) <= 6 and all(type(each) is int for each in value):
            value = value[0] if len(set(value)) == 1 else str(tuple(value))
        value = float(value) if isinstance(value, float) else value  # NumPy's is a subclass.
        if type(value) in (bool, int, float, str, type(None)) and key not in _UNSAID and not key.startswith("_"):
            last = key == "dim" and type(value) is int and first is not None and value >= 0
            found[key] = value - first.dim() if last and first is not None else value
    if name == "scaled_dot_product_attention" and found.get("scale") is None and first is not None:
        found["scale"] = first.shape[-1] ** -0.5
    return found


class LastWriters(TorchFunctionMode):
    """Knows, for the memory of each tensor, the operator that filled it and the last few that led to that."""

    def __init__(self, guard: TorchGuard) -> None:
        super().__init__()
        self.guard, self.watching = guard, True
        self._writers: dict[int, list[Record]] = {}
        self.files: set[str] = set()
        """From which tensors were made or copied."""

    def of(self, tensor: torch.Tensor) -> list[Record]:
        return self._writers.get(storage(tensor), [])

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not compiling() and self.watching:
            self.guard.run(self._note, function, args, kwargs or {}, result)
        return result

    def _note(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        name, first = operator_name(function), args[0] if args else None
        made = first if name == "__setitem__" else result
        if not isinstance(made, torch.Tensor) or not (place := storage(made)):
            return
        source = args[1] if name == "copy_" else first
        source = source if isinstance(source, torch.Tensor) else None
        if source is not None and storage(source) == place and (not writes(name) or name == "requires_grad_"):
            return
        if frame := context.caller():
            self.files.add(frame.f_code.co_filename)
        earlier = self.of(source) if source is not None and name in (*_KEEP_THE_WRITER, "copy_") else []
        if not earlier:
            own = {"name": name.strip("_"), "settings": settings_of(name, arguments_of(function, args, kwargs))}
            given = (tensor for _, tensor in leaves(args))
            earlier = [own | here(), *(each for tensor in given for each in self.of(tensor))][:_MOST_WRITERS]
        self._writers[place] = earlier
