"""Calls a module or a function in this process, watched, and leaves it and torch as they were."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...trace.format import Record
from ..config import ValuesConfig
from ..devices import PLACEMENT
from ..digest.fields import argument_leaves, leaves
from ..torch_guard import compiling
from .at_use import Retyped, writes
from .batch import Batch
from .sums import real, storage, sums
from .watcher import TRACING, Watcher


class _Undo(TorchFunctionMode):
    """Keeps what a call overwrites in tensors that it did not make, such as a cache."""

    def __init__(self) -> None:
        super().__init__()
        self._made: set[int] = set()
        self._before: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._untracked: list[torch.Tensor] = []

    def keep(self, tensor: Any) -> None:
        if not (isinstance(tensor, torch.Tensor) and storage(tensor)):
            return
        if storage(tensor) not in self._made:
            self._before.append((tensor.data, tensor.data.clone()))
        base = tensor if tensor._base is None else tensor._base
        if torch.is_grad_enabled() and not base.requires_grad:
            self._untracked.append(base)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if compiling():
            return function(*args, **kwargs)
        self.keep(args[0] if args and (writes(name) or kwargs.get("inplace")) else kwargs.get("out"))
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor) and name != "__get__":
            given = {storage(tensor) for _, tensor in leaves((args, kwargs))}
            self._made |= {storage(result)} - given
        return result

    def undo(self) -> None:
        for tensor in self._untracked:  # A write with gradients on has made it part of a graph.
            if tensor.requires_grad:
                tensor.detach_()
        for data, before in reversed(self._before):
            with torch.inference_mode(data.is_inference()):
                if not torch.equal(data, before):
                    data.copy_(before)


def _restore(container: Any, before: Any) -> None:
    container.clear()
    container.extend(before) if isinstance(container, list) else container.update(before)


@contextlib.contextmanager
def _as_it_was(model: Any, watcher: Watcher) -> Iterator[None]:
    """A function's modules show themselves only when they are called."""
    met: set[int] = set()
    writing = _Undo()
    with contextlib.ExitStack() as stack:

        def meet(module: torch.nn.Module, *_: Any) -> None:
            if compiling() or id(module) in met:
                return
            with torch._C.DisableTorchFunction():
                for part in (each for each in module.modules() if id(each) not in met):
                    met.add(id(part))
                    for held in (vars(part), *vars(part).values()):
                        if isinstance(held, (dict, list, set)):
                            stack.callback(_restore, held, copy.copy(held))
                    for buffer in part.buffers(recurse=False):  # Batch norm writes them without saying so.
                        writing.keep(buffer)
                watcher.meet(module)

        stack.enter_context(torch.random.fork_rng([]))
        stack.callback(PLACEMENT.set_random_states, PLACEMENT.random_states())
        stack.callback(writing.undo)
        if watcher.widening:
            stack.callback(watcher.widening.retyped.undo)
        if isinstance(owner := getattr(model, "__self__", model), torch.nn.Module):
            meet(owner)
        else:
            stack.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(meet))
        with writing:
            yield


def _copies(args: Any, kwargs: dict[str, Any], gradients: bool) -> Any:
    """A model may write to its inputs, or add to a cache among them."""
    tensors = (each for _, each in argument_leaves(args, kwargs))
    memo: dict[int, Any] = {id(t): t.detach().clone().requires_grad_(gradients and t.requires_grad) for t in tensors}
    return copy.deepcopy((args, kwargs), memo)


def _differentiate(watcher: Watcher, batch: Batch, result: Any, names: list[str]) -> None:
    """Sends the same random gradient back from each named output, and none from padding."""
    tracer, outputs, sent = watcher.tracer, dict(leaves(result)), []
    for weight in [each for each in tracer.names if isinstance(each, torch.nn.Parameter)]:
        TRACING.run(tracer.number, weight)  # No operator is seen to use those of a kernel or of TorchScript.
    named = [(seed, outputs[name]) for seed, name in enumerate(names) if outputs[name].requires_grad]
    sources = [(number, tensor) for number, tensor in tracer.sources.items() if tensor.requires_grad and tensor.is_leaf]
    with torch._C.DisableTorchFunction():
        for seed, output in named:
            generator = torch.Generator().manual_seed(seed)
            drawn = torch.randn(output.shape, generator=generator, dtype=torch.float32, device="cpu")
            by_token = batch.by_token(drawn)
            for place in batch.padding if by_token is not None else ():
                by_token[divmod(place, batch.length)] = 0  # type: ignore[index]
            sent.append(drawn.bfloat16().to(output))  # The same in any type.
    found: Any = [None] * len(sources)
    if named and sources:
        found = torch.autograd.grad([each for _, each in named], [t for _, t in sources], sent, allow_unused=True)
    with torch._C.DisableTorchFunction():
        for (number, tensor), gradient in zip(sources, found):
            gradient = real(torch.zeros_like(tensor) if gradient is None else gradient.to_dense()).double()
            along = float((gradient * real(tensor)).sum())
            tracer.values[number]["whole_gradient"] = [*sums(gradient.reshape(1, -1), output=True)[0], along]


def observe(
    model: Any, args: Any, kwargs: dict[str, Any], config: ValuesConfig, backward_from: list[str] | None = None
) -> tuple[Record, list[Record]]:
    """The call, and its values if `config` asks for them. What the model raises is let through."""
    gradients = backward_from is not None
    watcher = Watcher(config, Retyped(undoable=True))
    watcher.tracer.gradients = gradients
    args, kwargs = _copies(args, kwargs, gradients)
    with _as_it_was(model, watcher), torch.set_grad_enabled(gradients):
        with torch._C.DisableTorchFunction():
            for _, tensor in argument_leaves(args, kwargs) if watcher.widening else ():
                watcher.widen_input(tensor)
            batch, record = watcher.begin(model, args, kwargs)
        with watcher.calling(bool(record["followed"])):
            result = model(*args, **kwargs)
            watcher.tracer.on = False
            with torch._C.DisableTorchFunction():
                record = watcher.end(batch, record, result)
            if backward_from is not None:
                _differentiate(watcher, batch, result, backward_from)
    return record | watcher.weights(), watcher.values
