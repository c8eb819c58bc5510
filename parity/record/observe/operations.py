"""The torch operations of a rerun, each with its line and with those that last wrote its operands.

They hold source lines and arguments, so they go to a scratch folder and never into a trace.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import inspect
import itertools
import json
import linecache
import os
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...trace.format import Record, hexed
from .. import context
from ..config import OperationsConfig
from ..digest.fields import leaves, readable
from ..digest.shards import local
from ..digest.summaries import summarise
from ..digest.tensors import content_digest
from ..guard import Hook
from ..torch_guard import TorchGuard, in_backward
from .entries import Entry
from .optimizers import nodes_of_graph
from .randomness import drawn_since, torch_states

OPERATIONS_GUARD = TorchGuard(lambda error: None)
"""Operations only locate a difference, so a failure here costs no verdict."""
_MOST_OPERATIONS, _MOST_DRAWS, _MOST_GRAPHS = 50_000, 4096, {"evaluation": 4, "backward": 64}
_HISTORY, _ELEMENTS = 20_000, 50_000
"""Before the update in question, values are read for so many operations. So many elements count as one more."""
_COPIES = {"to", "cuda", "cpu", "clone", "contiguous", "deepcopy", "float", "half", "bfloat16", "double"}
_OVERWRITES = ("copy_", "__set__", "fill_", "zero_", "zeros_", "ones_", "constant_", "normal_", "uniform_", "random_")
_HOOKS = ("register_hook", "register_post_accumulate_grad_hook")
_READS_NO_VALUES = {"size", "dim", "numel", "stride", "data_ptr", "is_floating_point", "is_complex", "__len__"}

Named = Iterable[tuple[str, torch.Tensor]]


def _shown(value: Any) -> str | None:
    if value is None or isinstance(value, (bool, int, float, str, slice, torch.dtype, type(...))):
        return repr(value)[:60]
    if isinstance(value, (tuple, list)) and len(value) <= 6 and all(parts := list(map(_shown, value))):
        return f"({', '.join(map(str, parts))})"
    return None


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    with contextlib.suppress(RuntimeError, ValueError):  # A sparse, batched or lazy tensor has none.
        return local(tensor).untyped_storage()
    return None


def _writes(name: str) -> bool:
    """Whether the operation of this name changes its first argument, as a collective does too."""
    return name in ("__setitem__", "__set__") or name.startswith("dist.") or (name[-1] == "_" and name[-2:] != "__")


class _Operation:
    def __init__(self, order: int, name: str, arguments: dict[str, Any], **facts: Any) -> None:
        frame, self.order = context.caller(), order
        self.parents: list[_Operation | None] = []
        self.made_shapes: list[list[int]] = []
        settings = {key: _shown(value) for key, value in arguments.items() if not key.startswith("_")}
        self.facts: Record = {
            "name": name.strip("_") if name.endswith("__") else name,
            "where": context.line_of(frame),
            "source": linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()[:200] if frame else "",
            "via": None if not frame or context.is_the_users(frame) else context.where(),
            "settings": {key: text for key, text in settings.items() if text},
            **facts,
        }


class Operations:
    def __init__(self, asked: OperationsConfig | None) -> None:
        self._folder: str = asked.folder if asked else ""
        self._updates: list[int] = asked.updates if asked else []
        self._order, self._history = itertools.count(), float(_HISTORY)
        self._makers, self._writers = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        """By tensor, and by storage."""
        self._sketches: dict[str, Any] = {}
        self._asks_for_nodes = bool(asked and asked.nodes)
        self._hooks: list[Record] = []
        self.seed: int | None = None
        self.begin(1)

    def begin(self, update: int) -> None:
        self.update, self.due = update, update in self._updates
        self.digesting = update > 1
        """Not during set-up, which may go through a whole data set."""
        if self._updates:
            self._draws: list[Record] = []
            self._outputs: list[_Operation | None] = []
            self._large = WeakIdKeyDictionary()
            self._backward, self._graphs = -1, dict(_MOST_GRAPHS)
            self._sequence: list[tuple[int, _Operation]] = []
            """Each operation, with the number that autograd would have given to the next node after it."""
            self._nodes: list[Record] = []

    def seeded(self, seed: int) -> None:
        self.seed, self._draws = seed, []

    def wants(self, name: str) -> bool:
        return self.update <= max(self._updates) and name not in _READS_NO_VALUES

    def _digest(self, tensor: torch.Tensor) -> str:
        """A data set is indexed once for each example, and is read only once for each write."""
        storage, writer = _storage(tensor), self._maker(tensor)
        if storage is not None and not storage.nbytes():  # Reading what FSDP has freed crashes.
            return ""
        if (known := self._large.get(tensor)) and known[0] is writer:
            return str(known[1])
        for _, values in readable([("", tensor)], widen=True):
            digest = hexed(content_digest(values))
            self._history -= values.numel() / _ELEMENTS
            if values.is_floating_point() and digest not in self._sketches:
                # Or a mask's -1e9 would drown all else. A tensor that torch.load is still building has no kernels.
                with contextlib.suppress(RuntimeError):
                    self._sketches[digest] = list(summarise([values.nan_to_num().asinh_()], digest=False)[0][1])
            if values.numel() > _ELEMENTS and values.dim() > 1:
                self._large[tensor] = writer, digest
            return digest
        return ""

    def operation(self, name: str, /, *args: Any, **kwargs: Any) -> Hook:
        arguments = {**{str(place + 1): value for place, value in enumerate(args)}, **kwargs}
        given = [leaf for key, value in arguments.items() if key != "out" for leaf in leaves(value, key, 1)]
        target = args[0] if args else given[0][1] if given else None
        in_place, now = _writes(name), self.due and self.digesting
        if name.endswith(_OVERWRITES) and not name.startswith("_foreach"):
            given = given[1:]
        read = now or self._history > 0
        digests, before = (
            [self._digest(tensor) for _, tensor in given] if read else [],
            self.due and not in_backward() and torch_states(),
        )
        parents = [self._maker(tensor) for _, tensor in given]
        result = yield
        made = [tensor for _, tensor in leaves(target if in_place or name in _HOOKS else result, "", 1)]
        if not made:
            return
        operation = _Operation(next(self._order), name, arguments, seed=self.seed, update=self.update)
        if name in _HOOKS and made[0].is_leaf:
            self._hooks = [*self._hooks[-15:], operation.facts]
            return
        if before and drawn_since(before) and len(self._draws) < _MOST_DRAWS:
            self._draws.append(self._draw(operation, made[0]))
        if read or name in _COPIES:  # Without this bound, each operation would keep all before it alive.
            operation.parents = parents
        vectors = (each for each in zip(given[1:], digests[1:]) if each[0][1].dim() == 1 and not in_place)
        counts = [tensor for (_, tensor), then in vectors if self._digest(tensor) != then]
        operation.facts.update(copy=name in _COPIES, in_backward=in_backward(), keeps_count=bool(counts))
        self._wrote(operation, [], counts, in_place=True)
        self._wrote(operation, [tensor for _, tensor in given], made, in_place or "out" in kwargs)
        if read:
            self._history -= 1
            self._describe(operation, given, digests, made + counts)
        if now and not in_backward():
            self._watch_backward(operation, [tensor for _, tensor in given], made)

    def _draw(self, operation: _Operation, made: torch.Tensor) -> Record:
        name = operation.facts["name"]
        if name == "random_" and context.in_a_loader():  # Each iter() draws a seed from the global stream.
            name = "iter(DataLoader)"
        return operation.facts | {"name": name, "settings": {"shape": str(list(made.shape))}}

    def _writer(self, tensor: torch.Tensor) -> _Operation | None:
        storage = _storage(tensor)
        writer: _Operation | None = None if storage is None else self._writers.get(storage)
        return writer

    def _maker(self, tensor: torch.Tensor) -> _Operation | None:
        """A write through a view changes the tensor too."""
        maker = self._makers.get(tensor)
        if maker and isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction):
            maker.facts["custom"] = type(tensor.grad_fn).__name__.removesuffix("Backward")
            code = inspect.unwrap(tensor.grad_fn._forward_cls.backward).__code__
            file = context.file_of(code.co_filename)
            maker.facts["backward_at"] = f"{file}{code.co_firstlineno}" if file else None
        return max(filter(None, (maker, self._writer(tensor))), key=lambda each: each.order, default=None)

    def _wrote(self, operation: _Operation, given: list[Any], made: list[torch.Tensor], in_place: bool) -> None:
        sources = list(map(_storage, given))
        for tensor in made:
            self._makers[tensor], storage = operation, _storage(tensor)
            # In `p.data = value`, whoever made the value wrote it.
            fills = in_place and operation.facts["name"] != "set"
            if storage is not None and (fills or all(storage is not source for source in sources)):
                self._writers[storage] = operation

    def _describe(self, operation: _Operation, given: list[Any], digests: list[str], made: list[Any]) -> None:
        facts = operation.facts
        facts["given"] = [[name, digest] for (name, _), digest in zip(given, digests)]
        facts["made"] = ["" if "empty" in facts["name"] else self._digest(tensor) for tensor in made]
        operation.made_shapes = [[] if tensor.is_nested else list(tensor.shape) for tensor in made]
        facts["dtype"] = str(made[0].dtype).removeprefix("torch.") if made else None
        facts["shapes"] = [list(tensor.shape) for _, tensor in given if not tensor.is_nested]

    def _watch_backward(self, operation: _Operation, given: list[Any], made: list[torch.Tensor]) -> None:
        facts = operation.facts
        tracked = any(tensor.requires_grad for tensor in given)
        facts["cut"] = tracked and all(t.is_floating_point() and not t.requires_grad for t in made)
        facts["no_grad"] = not torch.is_grad_enabled()
        if self._asks_for_nodes:
            self._sequence.append((torch.autograd._get_sequence_nr(), operation))

        def reached(gradient: Any) -> None:
            facts.update(gradient=None if gradient is None else self._digest(gradient), reached=next(self._order))

        if made[0].grad_fn is not None:
            made[0].register_hook(lambda gradient: OPERATIONS_GUARD.run(reached, gradient))

    def called(self, outputs: list[torch.Tensor], evaluates: bool) -> None:
        self._outputs += [self._maker(tensor) for tensor in outputs if tensor.requires_grad]
        if evaluates:
            self._write("evaluation", outputs=list(map(self._maker, outputs)))

    def backward_begins(self, loss: Any) -> None:
        """One operation may make several nodes, and the last of a weight's gradient is no operation's result."""
        numbers = [number for number, _ in self._sequence]

        def ran(facts: Record, made: Any, given: Any) -> None:
            digests = [["" if each is None else self._digest(each) for each in side] for side in (given, made)]
            self._nodes.append(facts | {"given": [["", digest] for digest in digests[0]], "made": digests[1]})

        for node in nodes_of_graph(loss) if numbers else ():
            if (place := bisect.bisect_right(numbers, node._sequence_nr())) < len(numbers):
                custom = type(node).__name__ if isinstance(node, torch.autograd.function.BackwardCFunction) else None
                facts = self._sequence[place][1].facts | {"node": node.name(), "custom": custom}
                node.register_hook(functools.partial(OPERATIONS_GUARD.run, ran, facts))

    def backward_done(self, loss: Any) -> None:
        self._write("backward", losses=[self._maker(tensor) for _, tensor in leaves(loss)], outputs=self._outputs)
        self._outputs, self._draws, self._backward, self._large = [], [], next(self._order), WeakIdKeyDictionary()
        self._nodes = []

    def note_held(self, kind: str, tensors: Named) -> None:
        """Tensors that the script holds, each with whoever wrote it last. They are the operands of one last step."""
        if not self.due:
            return
        named, end = list(tensors), _Operation(next(self._order), kind, {}, seed=None, update=self.update)
        self._large = WeakIdKeyDictionary()
        writers = (self._writer(tensor) for _, tensor in named)
        # Backward writes gradients out of sight, so an earlier writer of one is stale.
        end.parents = [
            each if each and (kind != "gradients" or each.order > self._backward) else None for each in writers
        ]
        self._describe(end, named, [self._digest(tensor) for _, tensor in named], [])
        if kind == "weights":
            self._add_copies(end)
        self._write(kind, outputs=[end])

    def _add_copies(self, end: _Operation) -> None:
        """Whatever else lives on, has a weight's shape and was written in this update, as a moving average is."""
        recent = {each for each in self._writers.values() if each.facts["update"] == self.update} - set(end.parents)
        shapes = [shape for shape in end.facts["shapes"] if shape]
        for writer in sorted(recent, key=lambda each: each.order):
            for digest, shape in zip(writer.facts.get("made", ()), writer.made_shapes):
                if shape in shapes:
                    end.parents.append(writer)
                    end.facts["given"].append(["a copy of a weight", digest])
                    end.facts["shapes"].append(shape)

    def note_entries(self, kind: str, entries: list[Entry]) -> None:
        """Their `gradients`, or their values."""
        named = [((entry.names or ["a parameter"])[0], entry) for entry in entries] if self.due else []
        if kind == "gradients":
            trained = [(name, each) for name, each in named if each.kind == "parameter" and each.tensor.is_leaf]
            self.note_held(kind, ((name, each.grad) for name, each in trained if each.grad is not None))
        else:
            self.note_held(kind, ((name, each.tensor) for name, each in named))

    def _write(self, kind: str, **ends: list[_Operation | None]) -> None:
        """The graph that leads to those ends, or as much of it as is nearest to them."""
        self._graphs[kind] = self._graphs.get(kind, 4) - 1
        if self._graphs[kind] < 0:
            return
        found = list(dict.fromkeys(each for listed in ends.values() for each in listed if each))
        seen = set(found)
        for operation in found:
            for parent in operation.parents:
                if parent and parent not in seen and len(found) < _MOST_OPERATIONS:
                    seen.add(parent)
                    found.append(parent)
        found.sort(key=lambda operation: operation.order)
        places: dict[_Operation | None, int] = {operation: place for place, operation in enumerate(found)}
        digests = {digest for each in found for digest in (*each.facts.get("made", ()), each.facts.get("gradient", ""))}
        digests |= {digest for each in found for _, digest in each.facts.get("given", ())}
        record = {
            "operations": [each.facts | {"parents": list(map(places.get, each.parents))} for each in found],
            "sketches": {digest: self._sketches[digest] for digest in digests & self._sketches.keys()},
            "hooks": self._hooks,
            "draws": self._draws,
            "nodes": self._nodes,
            **{name: [places[each] for each in listed if each] for name, listed in ends.items()},
        }
        with open(os.path.join(self._folder, f"{kind}-{context.rank()}-{self.update}.jsonl"), "a") as file:
            file.write(json.dumps(record) + "\n")
