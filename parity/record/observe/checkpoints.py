"""What a script saves, at any depth, what becomes of the files, and loads that miss their parameters."""

from __future__ import annotations

import contextlib
import os
import re
import types
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ...trace.format import Record, combine, hexed, rounded
from .. import context
from ..digest.summaries import summarise
from ..digest.tensors import Unreadable, layout, of_text, plain, sampled
from .registry import TensorRegistry

_MAX_TENSORS, _MAX_OTHERS, _MAX_FILES, _MAX_LOADS = 20_000, 64, 64, 8
_NO_INSIDE = (str, bytes, int, float, type(None), type, types.ModuleType, types.FunctionType, types.MethodType)
_EVERY_MODULES = {*vars(torch.nn.Module()), "_c"} - {"training"}
_SIMPLE = (str, bytes, int, float)
_RANDOM_STATE = re.compile(r"rng|random|seed|generator", re.I)
_GPU_STATE_BYTES = 64
_BY_DEVICE = re.compile(r"(^|\.)(cuda|xpu|mps|npu|hpu|mlu|musa)(\.\d+)?$")
"""As transformers' Trainer saves them: under the kind of device, and in a list if there are several."""


def _inside(value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, torch.jit.ScriptModule):
        return value.state_dict().items()
    if isinstance(value, torch.nn.Module):
        rest = [item for item in vars(value).items() if item[0] not in _EVERY_MODULES]
        # A quantised layer shows its weights only through state_dict.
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
    of_a_gpu = tensor.is_cpu and len(tensor) <= _GPU_STATE_BYTES and _BY_DEVICE.search(name)
    return len(tensor) == len(torch.get_rng_state()) or bool(of_a_gpu or _RANDOM_STATE.search(name))


def _from_numpy(value: Any) -> Any:
    """An array of real numbers is as good as a tensor. Any other may be a random state, or text."""
    if type(value).__module__ != "numpy" or not hasattr(value, "tobytes"):
        return value
    with contextlib.suppress(TypeError, ValueError):
        if value.dtype.kind == "f" and value.ndim:
            return torch.from_numpy(value.copy())
    return repr(value.tolist())


def _contents(root: Any) -> Iterable[tuple[str, Any]]:
    """Tensors, numbers and text."""
    waiting, seen = [("", root)], {}
    while waiting:
        name, value = waiting.pop()
        value = _from_numpy(value)
        if isinstance(value, torch.Tensor):
            if not _is_random_state(name, value):
                yield name or "the tensor", value
        elif isinstance(value, _SIMPLE):
            yield name, value
        elif not isinstance(value, _NO_INSIDE) and id(value) not in seen:
            seen[id(value)] = value  # Kept, so that its id is not used again.
            waiting += [
                (f"{name}.{key}"[-200:] if name else key[:200], item) for key, item in list(_inside(value))[::-1]
            ]


def describe_saved(value: Any) -> Record:
    rows: list[list[Any]] = []
    others: dict[str, int] = {}
    unread = rest = 0
    for name, item in _contents(value):
        if not isinstance(item, torch.Tensor):
            key = name.partition(".")[0][:40]
            key = key if key in others or len(others) < _MAX_OTHERS else "the rest"
            others[key] = others.get(key, 0) + of_text(ascii((name, item)))
            continue
        try:
            tensor = plain(item)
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
    return {"tensors": rows, "unread": unread, "others": {key: hexed(digest) for key, digest in others.items()}}


class Saves:
    """A checkpoint is often written under one name, and then renamed, copied to `best`, or pruned."""

    def __init__(self) -> None:
        self._news: dict[Any, Record] = {}
        self._files: dict[str, Record] = {}
        self._told: set[str] = set()

    def add(self, path: str | None, found: Record) -> None:
        key = os.path.abspath(path) if path else object()
        self._news[key] = {**found, "file": context.shown(path)}
        if isinstance(key, str):
            self._files.pop(key, None)
            self._files[key] = found
            if len(self._files) > _MAX_FILES:
                del self._files[next(iter(self._files))]

    def _under(self, path: str) -> list[str]:
        return [known for known in self._files if f"{known}{os.sep}".startswith(f"{path}{os.sep}")]

    def copied(self, source: str, target: str) -> None:
        for path, found in [(path, self._files[path]) for path in self._under(source)]:
            self.add(target + path[len(source) :], {**found, "where": context.where()})

    def removed(self, gone: str, renamed: bool = False) -> None:
        """A file that is deleted may have been uploaded first, so it still counts as saved."""
        for path in self._under(gone):
            del self._files[path]
            if (untold := self._news.pop(path, None)) and not renamed:
                self._news[object()] = untold
                self._told.add(path)
            if path in self._told:
                self._told.remove(path)
                self._news[path] = {"file": context.shown(path), "tensors": [], "unread": 0, "gone": True}

    def take(self) -> list[Record]:
        news, self._news = self._news, {}
        self._told = self._files.keys() & {*self._told, *news}
        return list(news.values())


def _prefix(key: str, others: set[str]) -> str | None:
    """What must be taken off the front of `key` to leave one of `others`."""
    cuts = (place + 1 for place, letter in enumerate(key) if letter == ".")
    return next((key[:cut] for cut in cuts if key[cut:] in others), None)


class Loads:
    """Calls of `load_state_dict` that were meant for parameters, and missed them."""

    def __init__(self) -> None:
        self.missed: list[Record] = []
        self._suspects: list[tuple[Record, list[torch.Tensor], str | None]] = []

    def note(self, module: torch.nn.Module, given: Any, result: Any) -> None:
        missing, unexpected = (set(getattr(result, name, ())) for name in ("missing_keys", "unexpected_keys"))
        own = dict(module.named_parameters())
        loaded = {id(tensor) for name, tensor in own.items() if name not in missing}
        self._suspects = [each for each in self._suspects if loaded.isdisjoint(map(id, each[1]))]
        if not (missing and unexpected):
            return
        extra = {key[len(cut) :]: cut for key in unexpected if (cut := _prefix(key, missing))}
        lacking = {name: cut for name in missing if (cut := _prefix(name, unexpected))}
        keys = {name: cut + name for name, cut in extra.items()} | {n: n[len(cut) :] for n, cut in lacking.items()}
        names = [
            name for name in own if name in keys and getattr(given.get(keys[name]), "shape", None) == own[name].shape
        ]
        record: Record = {"where": context.where(), "keys": len(given), "matched": len(given) - len(unexpected)}
        if names:
            record.update(prefix=extra.get(names[0]) or lacking[names[0]], in_the_keys=names[0] in extra)
        elif not record["matched"]:
            names = list(own)
        if names and len(self._suspects) < _MAX_LOADS:
            tensors: list[torch.Tensor] = [own[name] for name in names]
            self._suspects.append(({**record, "missed": len(names), "first": names[0]}, tensors, sampled(tensors)))

    def confirm(self, registry: TensorRegistry) -> None:
        """Once a model is in use: a script may try one way to load, and then another."""
        for record, tensors, then in self._suspects:
            if then and not registry.is_new(tensors[0]) and sampled(tensors) == then and len(self.missed) < _MAX_LOADS:
                self.missed.append(record)
        self._suspects = []
