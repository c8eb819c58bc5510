"""Watches calls of models: widens them, describes their outputs, and follows the values of some."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...trace.format import Record
from .. import context
from ..config import ValuesConfig
from ..devices import has_float64
from ..torch_guard import TorchGuard
from .at_use import NARROW, Retyped, WideningAtUse
from .batch import Batch, named_inputs
from .lines import LastWriters, literals_in
from .sums import epsilon, storage
from .tracer import Tracer, sampled, stored_epsilon

_MOST_SUMS = 300_000
"""With this many, no further call is followed."""


TRACING = TorchGuard(lambda error: None)
"""Values only locate a difference, so a failure in following them costs no verdict."""


def eager() -> Any:
    """Compiled code shows no lines. What the compiler makes of it is judged in the run that is not widened."""
    stance = getattr(getattr(torch, "compiler", None), "set_stance", None)
    return stance("force_eager") if stance and "torch._dynamo" in sys.modules else contextlib.nullcontext()


class Watcher:
    def __init__(self, config: ValuesConfig, retyped: Retyped) -> None:
        self.config, TRACING.on = config, True
        self.widening = WideningAtUse(retyped, in_place=config.widen == "in place") if config.widen else None
        self.writers = LastWriters(TRACING)
        self.tracer = Tracer(TRACING, self.writers, self.widening)
        self.calls = 0
        self._models = WeakIdKeyDictionary()
        self._read: set[str] = set()
        self._stored: set[float] = set()
        self.epsilon = self._total = 0.0

    def meet(self, module: torch.nn.Module) -> None:
        """Learns its names, and how its weights are stored."""
        if module in self._models:
            return
        self._models[module] = len(self._models)
        for name, part in (*module.named_modules(), *module.named_parameters(), *module.named_buffers()):
            self.tracer.names.setdefault(part, name)
        for weight in (each for each in module.parameters() if each.is_floating_point() and storage(each)):
            self._stored.add(stored_epsilon(weight))
            self.epsilon = max(self.epsilon, epsilon(weight.dtype))
            self._total += float(sampled(weight).cpu().double().abs().sum())
        if self.widening and (dtype := getattr(torch, self.config.weights_as or "", None)):
            saved = (each for each in module.state_dict().values() if isinstance(each, torch.Tensor))
            self.widening.weights_as.update(dict.fromkeys(map(storage, saved), dtype))
        if self.widening and self.widening.in_place:
            for tensor in (*module.parameters(), *module.buffers()):
                self.widening.tensor(tensor)

    @property
    def values(self) -> list[Record]:
        return self.tracer.values if TRACING.on else []

    def weights(self) -> Record:
        """Of the models so far."""
        asked = self.widening.coarsest if self.widening else 0.0
        return {
            "stored_epsilon": min(self._stored, default=0),
            "weights": self._total,
            "epsilon": max(self.epsilon, asked),
        }

    def widen_input(self, tensor: torch.Tensor) -> None:
        if self.widening and tensor.dtype in NARROW and (self.widening.in_place or has_float64(tensor.device)):
            self.widening.retyped.widen(tensor, NARROW[tensor.dtype])

    def begin(self, model: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Batch, Record]:
        batch, number = Batch(named_inputs(model, args, kwargs)), self.calls
        self.calls += 1
        record: Record = batch.describe() | {"number": number, "followed": self._followed(number, batch)}
        if isinstance(model, torch.nn.Module):
            self.meet(model)
            record["model"] = self._models.get(model, 0)
        if record["followed"]:
            TRACING.run(self.tracer.begin, number, batch, record["followed"])
        return batch, record

    def _followed(self, number: int, batch: Batch) -> list[int]:
        """The tokens that get sums of their own."""
        config, padding = self.config, set(batch.padding)
        if number not in config.calls or sum(len(each.get("tokens", ())) for each in self.tracer.values) > _MOST_SUMS:
            return []
        places = range(len(batch.tokens))
        if config.example is not None:
            start = min(config.example, batch.examples - 1) * batch.length
            places = range(start + min(config.position, batch.length - 1), start + batch.length)
        return [place for place in places if place not in padding][: config.tokens]

    @contextlib.contextmanager
    def calling(self, follows: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.widening or follows:
                stack.enter_context(eager())
            if self.widening:
                stack.enter_context(self.widening.everywhere())
            if follows:
                self.tracer.on = True
                stack.callback(setattr, self.tracer, "on", False)
                stack.enter_context(self.tracer)
            yield

    def _weights_and_literals(self) -> list[Any]:
        """A weight that the call did not use still shows that it was loaded. A literal may show where."""
        parts = list(self.tracer.names)
        weights = (each for each in parts if isinstance(each, torch.nn.Parameter) and storage(each))
        for weight in () if self.config.update else weights:  # In training they may be shards.
            self.tracer.number(weight)
        forwards = (inspect.unwrap(type(each).forward) for each in parts if isinstance(each, torch.nn.Module))
        paths = {each.__code__.co_filename for each in forwards if inspect.isfunction(each)} | self.writers.files
        new, self._read = sorted(filter(context.is_a_users_file, paths - self._read)), paths
        return [each for path in new for each in literals_in(path)]

    def end(self, batch: Batch, record: Record, result: Any) -> Record:
        if record["followed"]:
            TRACING.run(self.tracer.mark, "output", result)
            record["literals"] = TRACING.run(self._weights_and_literals) or []
        return record | self.weights() | {"outputs": batch.describe_outputs(result)}
