"""Follows each NaN and infinity from the operator that made it, in forward, backward and the step.

Only one that reaches a loss or a weight is written, so a mask that softmax absorbs is never blamed.
"""

from __future__ import annotations

import functools
import json
import os
from collections import Counter
from itertools import count, takewhile
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode

from ...trace.format import Record
from .. import context
from ..config import NotFiniteConfig
from ..digest.fields import leaves
from ..guard import Hook
from ..recorder import Recorder
from ..torch_guard import TorchGuard
from ..values.lines import here
from ..values.sums import real, storage

_MOST_INPUTS = 4
_ENGINE = ("_engine_run_backward", "backward", "grad")


def _odd(value: Any) -> dict[str, int]:
    """How many of its numbers are NaN, inf and -inf."""
    tensor = torch.tensor(value, dtype=torch.float64) if isinstance(value, float) else value
    if tensor.is_nested or not storage(tensor) or not (tensor.is_floating_point() or tensor.is_complex()):
        return {}
    if (values := real(tensor)).isfinite().all():
        return {}
    found = {"NaN": values.isnan(), "inf": values.isposinf(), "-inf": values.isneginf()}
    return {kind: int(where.sum()) for kind, where in found.items() if where.any()}


def _described(name: str, value: Any) -> Record:
    if not isinstance(value, torch.Tensor):
        return {"name": name, "number": repr(value)}
    values = real(value).double()
    finite = values[values.isfinite()]
    span = [float(finite.min()), float(finite.max())] if finite.numel() else None
    holds = {kind: many for kind, many in {"zero": int((values == 0).sum()), **_odd(value)}.items() if many}
    dtype = str(value.dtype).removeprefix("torch.")
    return {"name": name, "dtype": dtype, "shape": list(value.shape), "span": span, "holds": holds}


def _inputs(operator: Any, args: Any, kwargs: dict[str, Any], place: int) -> list[tuple[str, Any]]:
    """The tensors and floats that go into its result at that place. A `_foreach_` operator has one for each."""
    found: list[tuple[str, Any]] = []
    for name, value in (*zip((each.name for each in operator._schema.arguments), args), *kwargs.items()):
        several = list(value) if isinstance(value, (list, tuple)) else [value]
        if len(several) > place and operator.__name__.startswith(("_foreach_", "_fused_")):
            several = [several[place]]
        overwritten = name == "out" or (name == "self" and operator.__name__.startswith(("copy_", "fill_")))
        tensors = (each for each in several if isinstance(each, torch.Tensor) and storage(each) and not each.is_nested)
        found += [] if overwritten else [(name, each) for each in (*tensors, *(e for e in several if type(e) is float))]
    return found


class NotFinite(TorchDispatchMode):
    def __init__(self, recorder: Recorder, config: NotFiniteConfig) -> None:
        super().__init__()
        self.recorder, self.config, self.guard = recorder, config, TorchGuard(lambda error: None)
        self._origins: dict[int, Record] = {}
        """By storage."""
        self._forward: dict[int, Record] = {}
        """By the number of an autograd node: the operator that made it."""
        self._order = count()
        self.guard.wrap(torch.autograd, "backward", self._backward)
        register_optimizer_step_post_hook(lambda optimizer, *_: self.guard.run(self._stepped, optimizer))

    @property
    def _due(self) -> bool:
        return self.recorder.updates + 1 >= self.config.first

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._due or getattr(operator, "is_view", True) or "empty" in operator.__name__:
            return operator(*args, **(kwargs or {}))
        return self.guard.call(functools.partial(self._operator, operator), operator, args, kwargs or {})

    def _place(self, operator: Any) -> Record:
        """In backward, the forward line whose gradient this is, unless it is the user's own code that runs."""
        own = {"name": operator.overloadpacket.__name__.strip("_").removeprefix("foreach_")}
        if (node := torch._C._current_autograd_node()) is None:
            record = own | here()
            self._forward.setdefault(torch._C._autograd._get_sequence_nr() - 1, record)
            return record
        frames = takewhile(lambda each: not _starts_backward(each), context.frames())
        if context.caller() in frames or not (forward := self._forward.get(node._sequence_nr())):
            return own | here() | {"backward": True}
        return own | forward | {"name": own["name"], "backward": True, "gradient_of": forward["name"]}

    def _operator(self, operator: Any, /, *args: Any, **kwargs: Any) -> Hook:
        place, schema = self._place(operator), operator._schema.arguments
        named = {**dict(zip((each.name for each in schema), args)), **kwargs}
        written = [named.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write]
        before = {id(tensor): tensor.clone() for _, tensor in leaves(written, "", 1) if storage(tensor)}
        result = yield
        for group in written or [result]:
            for number, (_, tensor) in enumerate(leaves(group, "", 1)):
                if made := _odd(tensor):
                    given = [(n, e, before.get(id(e), e)) for n, e in _inputs(operator, args, kwargs, number)]
                    self._origins[storage(tensor)] = self._origin(place, made, given)
                elif not written:
                    self._origins.pop(storage(tensor), None)

    def _origin(self, place: Record, made: dict[str, int], given: list[tuple[str, Any, Any]]) -> Record:
        """`given` has each input's name, itself, and its values before the operator wrote to it."""
        own = place | {"makes": "NaN" if "NaN" in made else "infinity", "order": next(self._order)}
        held: Counter[str] = Counter()
        earlier = []
        for _, itself, values in given:
            if odd := _odd(values):
                held.update(odd)
                known = self._origins.get(storage(itself)) if isinstance(itself, torch.Tensor) else None
                earlier.append(("NaN" in odd, known or own | {"given": True}))
        if held["NaN"]:
            first = min((each for nan, each in earlier if nan), key=lambda each: each["order"])
        else:  # An infinity that no operator has made is written on purpose, as a mask is.
            first = max((each for _, each in earlier), key=lambda e: ("given" not in e, e["order"]), default={})
        passes_on = held["NaN"] or ("NaN" not in made and len(made) <= len(held))
        # Softmax absorbs a mask however that was made, and fails only for a row that is masked throughout.
        absorbs = set(held) == {"-inf"} and made.get("NaN", 0) < held["-inf"]
        if "inputs" in first and passes_on:
            return first
        if "inputs" in first and "NaN" in made and not ("given" in first or absorbs):
            return first | {"then": first.get("then") or own}
        inputs = [_described(name, values) for name, _, values in given[:_MOST_INPUTS]]
        mask = first if "inputs" in first and "NaN" in made else None
        return (first if passes_on else own) | {"inputs": inputs, "mask": mask}

    def _write(self, reaches: str, tensors: Any) -> None:
        lost = (self._origins.get(storage(tensor)) for _, tensor in leaves(tensors) if self._due and _odd(tensor))
        if origin := min(filter(None, lost), key=lambda each: each["order"], default=None):
            with open(os.path.join(self.config.folder, f"{context.rank()}.jsonl"), "a") as file:
                found = {"reaches": reaches, "update": self.recorder.updates + 1, "rank": context.rank()}
                file.write(json.dumps(origin | found) + "\n")

    def _backward(self, /, tensors: Any = None, *args: Any, **kwargs: Any) -> Hook:
        if torch._C._current_autograd_node() is None:
            self._write("the loss", tensors)
        yield

    def _stepped(self, optimizer: torch.optim.Optimizer) -> None:
        self._write("the weights", [group["params"] for group in optimizer.param_groups])
        self._forward.clear()


def _starts_backward(frame: Any) -> bool:
    return frame.f_code.co_name in _ENGINE and str(frame.f_globals.get("__name__")).startswith("torch.autograd")
