"""Each torch operation of an update that is in question, with its line. Only a rerun asks for this.

It holds source lines and arguments, so it goes to a scratch folder and never into a trace.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import linecache
import os
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...trace.format import Record, hexed
from .. import context
from ..config import OperationsConfig
from ..digest.fields import leaves, readable
from ..digest.shards import local
from ..digest.tensors import content_digest
from ..guard import Hook
from ..torch_guard import TorchGuard
from .entries import Entry
from .randomness import torch_states

OPERATIONS_GUARD = TorchGuard(lambda error: None)
"""Operations only locate a difference, so a failure here costs no verdict."""
_MOST_OPERATIONS, _MOST_DRAWS, _MOST_EVALUATED = 50_000, 4096, 4
_COPIES = {"to", "cuda", "cpu", "clone", "contiguous", "deepcopy", "float", "half", "bfloat16", "double"}
_HOOKS = ("register_hook", "register_post_accumulate_grad_hook")


def _shown(value: Any) -> str | None:
    if value is None or isinstance(value, (bool, int, float, str, slice, torch.dtype, type(...))):
        return repr(value)[:60]
    if isinstance(value, (tuple, list)) and len(value) <= 6 and all(parts := list(map(_shown, value))):
        return f"({', '.join(map(str, parts))})"
    return None


def _digest(tensor: torch.Tensor) -> str:
    return next((hexed(content_digest(values)) for _, values in readable([("", tensor)], widen=True)), "")


def _storage(tensor: torch.Tensor) -> int:
    with contextlib.suppress(RuntimeError):
        return int(local(tensor).untyped_storage().data_ptr())
    return 0


class _Operation:
    def __init__(self, order: int, name: str, arguments: dict[str, Any], seed: int | None) -> None:
        frame, self.order = context.caller(), order
        self.parents: list[_Operation | None] = []
        settings = {key: _shown(value) for key, value in arguments.items() if not key.startswith("_")}
        self.facts: Record = {
            "name": name,
            "where": context.line_of(frame),
            "source": linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()[:200] if frame else "",
            "via": None if not frame or context.is_the_users(frame) else context.where(),
            "settings": {key: text for key, text in settings.items() if text},
            "seed": seed,
        }


class Operations:
    def __init__(self, asked: OperationsConfig | None) -> None:
        self._folder: str = asked.folder if asked else ""
        self._updates: list[int] = asked.updates if asked else []
        self._order, self._written = itertools.count(), 0
        self._hooks: list[Record] = []
        self.seed: int | None = None
        self.begin(1)

    def begin(self, update: int) -> None:
        self.update, self.due = update, update in self._updates
        self.digesting = update > 1
        """Not during set-up, which may go through a whole data set."""
        if self._updates:
            self._makers = WeakIdKeyDictionary()
            self._writers: dict[int, _Operation] = {}
            self._draws: list[Record] = []
            self._outputs: list[_Operation | None] = []
            self._backward, self._evaluated = -1, 0

    def seeded(self, seed: int) -> None:
        self.seed, self._draws = seed, []

    def wants(self, name: str) -> bool:
        return self.due or name in _HOOKS

    def operation(self, name: str, /, *args: Any, **kwargs: Any) -> Hook:
        arguments = {**{str(place + 1): value for place, value in enumerate(args)}, **kwargs}
        given = [leaf for key, value in arguments.items() for leaf in leaves(value, key, 1)]
        in_place = name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__"))
        digests = [_digest(tensor) for _, tensor in given] if self.digesting and self.due else []
        before = torch_states()
        result = yield
        drew = not all(map(torch.equal, before, torch_states()))
        target = args[0] if args else given[0][1] if given else None
        made = [tensor for _, tensor in leaves(target if in_place or name in _HOOKS else result, "", 1)]
        if not made:
            return
        shown = name.strip("_") if name.endswith("__") else name
        operation = _Operation(next(self._order), shown, arguments, self.seed)
        if name in _HOOKS:
            self._hooks = [*self._hooks[-15:], operation.facts] if made[0].is_leaf else self._hooks
        elif drew and len(self._draws) < _MOST_DRAWS:
            self._draws.append(self._draw(operation, made[0]))
        if self.digesting and self.due:
            self._link(operation, given, digests, made)
        if self.due and name not in _HOOKS:
            self._wrote(operation, [tensor for _, tensor in given], made, in_place)

    def _draw(self, operation: _Operation, made: torch.Tensor) -> Record:
        name = operation.facts["name"]
        if name == "random_" and context.in_a_loader():  # Each iter() draws a seed from the global stream.
            name = "iter(DataLoader)"
        return operation.facts | {"name": name, "settings": {"shape": str(list(made.shape))}}

    def _maker(self, tensor: torch.Tensor) -> _Operation | None:
        """A write through a view changes the tensor too."""
        maker, writer = self._makers.get(tensor), self._writers.get(_storage(tensor))
        if maker and isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction):
            maker.facts["custom"] = type(tensor.grad_fn).__name__.removesuffix("Backward")
        return writer if maker and writer and writer.order > maker.order else maker

    def _link(self, operation: _Operation, given: list[Any], digests: list[str], made: list[torch.Tensor]) -> None:
        facts = operation.facts
        operation.parents = [self._maker(tensor) for _, tensor in given]
        facts.update(given=[[name, digest] for (name, _), digest in zip(given, digests)], made=list(map(_digest, made)))
        facts["shapes"] = [list(tensor.shape) for _, tensor in given if not tensor.is_nested]
        vectors = ((tensor, then) for (_, tensor), then in zip(given[1:], digests[1:]) if tensor.dim() == 1)
        facts["keeps_count"] = any(_digest(tensor) != then for tensor, then in vectors)
        tracked = any(tensor.requires_grad for _, tensor in given)
        facts["cut"] = tracked and all(t.is_floating_point() and not t.requires_grad for t in made)
        facts["no_grad"] = not torch.is_grad_enabled()
        for tensor in made:
            self._makers[tensor] = operation

        def reached(gradient: Any) -> None:
            facts.update(gradient=None if gradient is None else _digest(gradient), reached=next(self._order))

        if made[0].grad_fn is not None:
            made[0].register_hook(lambda gradient: OPERATIONS_GUARD.run(reached, gradient))

    def _wrote(self, operation: _Operation, given: list[Any], made: list[torch.Tensor], in_place: bool) -> None:
        sources, name = list(map(_storage, given)), operation.facts["name"]
        if name == "set":  # As in `p.data = value`: whoever made the value wrote it.
            return
        inherited = self._writers.get(sources[0]) if sources and name in _COPIES else None
        for storage in filter(None, map(_storage, made)):
            if in_place or storage not in sources:
                self._writers[storage] = inherited or operation

    def called(self, outputs: list[torch.Tensor], evaluates: bool) -> None:
        self._outputs += [self._maker(tensor) for tensor in outputs if tensor.requires_grad]
        if evaluates and self._evaluated < _MOST_EVALUATED:
            self._evaluated += 1
            self._write_graph("evaluation", [], list(map(self._maker, outputs)))

    def backward_done(self, loss: Any) -> None:
        self._write_graph("backward", [self._maker(tensor) for _, tensor in leaves(loss)], self._outputs)
        self._outputs, self._draws, self._backward = [], [], next(self._order)

    def _write_graph(self, kind: str, losses: list[_Operation | None], outputs: list[_Operation | None]) -> None:
        found = list(dict.fromkeys(filter(None, (*losses, *outputs))))
        seen = set(found)
        for operation in found:
            for parent in operation.parents:
                if parent and parent not in seen:
                    seen.add(parent)
                    found.append(parent)
        found.sort(key=lambda operation: operation.order)
        places: dict[_Operation | None, int] = {operation: place for place, operation in enumerate(found)}
        self._written += len(found)
        if self._written <= _MOST_OPERATIONS:
            record = {
                "operations": [each.facts | {"parents": list(map(places.get, each.parents))} for each in found],
                "losses": [places[each] for each in losses if each],
                "outputs": [places[each] for each in outputs if each],
            }
            self._write(kind, record | {"hooks": self._hooks, "draws": self._draws})

    def note_writers(self, entries: list[Entry]) -> None:
        """Who last wrote each weight since the last step, and each gradient since backward."""
        if not self.due:
            return
        weights = {entry.number: self._writers.get(_storage(entry.tensor)) for entry in entries}
        held = {entry.number: entry.grad for entry in entries if entry.kind == "parameter" and entry.tensor.is_leaf}
        gradients = {number: self._writers.get(_storage(each)) for number, each in held.items() if each is not None}
        record = {
            "weights": {number: each.facts for number, each in weights.items() if each},
            "gradients": {n: each.facts for n, each in gradients.items() if each and each.order > self._backward},
        }
        self._write("writers", record)

    def _write(self, kind: str, record: Record) -> None:
        path = os.path.join(self._folder, f"{kind}-{context.rank()}-{self.update}.jsonl")
        with open(path, "a") as file:
            file.write(json.dumps(record) + "\n")
