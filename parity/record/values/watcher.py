"""Watches calls of models: widens them, describes their outputs, and follows the values of some."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from ...trace.format import Record
from ..config import ValuesConfig
from ..torch_guard import TorchGuard
from .at_use import Retyped, WideningAtUse
from .batch import Batch, named_inputs
from .lines import LastWriters
from .sums import epsilon, real, storage
from .tracer import Tracer, stored_epsilon


def eager() -> Any:
    """Compiled code shows no lines. What the compiler makes of it is judged in the run that is not widened."""
    stance = getattr(getattr(torch, "compiler", None), "set_stance", None)
    return stance("force_eager") if stance and "torch._dynamo" in sys.modules else contextlib.nullcontext()


class Watcher:
    def __init__(self, config: ValuesConfig, guard: TorchGuard, retyped: Retyped) -> None:
        self.config, self.guard = config, guard
        self.widening = WideningAtUse(retyped, in_place=config.widen == "in place") if config.widen else None
        self.writers = LastWriters(guard)
        self.tracer = Tracer(guard, self.writers)
        self.calls = 0
        self._models: dict[int, Record] = {}

    def meet(self, module: torch.nn.Module, prefix: str = "") -> Record:
        """Learns its names, and how its weights are stored."""
        if id(module) in self._models:
            return self._models[id(module)]
        for name, part in (*module.named_modules(), *module.named_parameters(), *module.named_buffers()):
            self.tracer.names.setdefault(part, prefix + name if name else prefix[:-1])
        weights = [each for each in module.parameters() if each.is_floating_point() and storage(each)]
        types = [stored_epsilon(each) for each in weights]
        total = sum(float(real(each).reshape(-1)[:256].double().abs().sum()) for each in weights)
        facts = {"model": len(self._models), "stored_epsilon": min(types, default=0.0), "weights": total}
        facts["epsilon"] = max((epsilon(each.dtype) for each in weights), default=0.0)
        if self.widening:
            if dtype := getattr(torch, self.config.weights_as or "", None):
                saved = (each for each in module.state_dict().values() if isinstance(each, torch.Tensor))
                self.widening.weights_as.update(dict.fromkeys(map(storage, saved), dtype))
            for each in (*weights, *module.buffers()) if self.widening.in_place else ():
                self.widening.tensor(each)
        self._models[id(module)] = facts | {"keeps": module}
        return self._models[id(module)]

    def begin(self, model: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Batch, Record]:
        batch, number = Batch(named_inputs(model, args, kwargs)), self.calls
        self.calls += 1
        facts = dict(self.meet(model)) if isinstance(model, torch.nn.Module) else {}
        facts.pop("keeps", None)
        followed = self._followed(number, batch)
        if followed:
            self.tracer.begin(number, batch, followed)
        return batch, facts | batch.describe() | {"number": number, "followed": followed}

    def _followed(self, number: int, batch: Batch) -> list[int]:
        """The tokens that get sums of their own."""
        config, padding = self.config, set(batch.padding)
        if number not in config.calls:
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

    def end(self, batch: Batch, record: Record, result: Any) -> Record:
        if record["followed"]:
            self.tracer.mark("output", result)
        asked = self.widening.coarsest if self.widening else 0.0
        return record | {"outputs": batch.describe_outputs(result), "epsilon": max(record.get("epsilon", 0.0), asked)}
