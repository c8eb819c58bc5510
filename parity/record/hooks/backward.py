"""Backward passes, in each way that torch offers them, and the clipping that follows."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from threading import get_ident
from typing import Any

import torch
from torch._functorch import eager_transforms

from ...trace.format import Record
from .. import context
from ..digest.fields import leaves
from ..digest.summaries import digests_later
from ..digest.tensors import Later, Unreadable, now
from ..digest.transfers import later, number_later
from ..guard import Arguments, Hook
from ..observe.calls import CLOCK, Call, describe_forward, describe_loss
from ..observe.entries import Entry
from ..observe.operations import OPERATIONS_GUARD
from ..observe.optimizers import leaves_of_graph
from ..observe.randomness import Streams
from ..observe.registry import describe_stage, joint_digest
from ..recorder import Recorder
from ..torch_guard import GRAD_SCALER, TorchGuard, in_backward

_SCALER_SETTINGS = ("init_scale", "growth_factor", "backoff_factor", "growth_interval")


class BackwardHooks:
    def __init__(self, guard: TorchGuard, recorder: Recorder) -> None:
        self.recorder = recorder
        self._loss_scale: Later[float | None] = now(None)
        self._functional_mark = 0
        self._differentiating: set[int] = set()
        """Threads that are in one of these functions. Each may call another."""
        guard.wrap(torch.autograd, "backward", self.backward)
        guard.wrap(torch.autograd, "grad", self.grad)
        # What torch.func.grad returns is built on this, and never comes through the two above as a training step.
        guard.wrap(eager_transforms, "grad_and_value_impl", self.transformed)
        guard.wrap(GRAD_SCALER, "scale", self.scale)
        for name in ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_"):
            hook = functools.partial(self.clip, "norm" if "norm" in name else "value")
            guard.wrap(torch.nn.utils, name, hook, torch.nn.utils.clip_grad)

    def _nested(self) -> bool:
        return in_backward() or get_ident() in self._differentiating

    def _differentiate(self, instead: Arguments | None = None) -> Hook:
        self._differentiating.add(get_ident())
        try:
            return (yield instead)
        finally:
            self._differentiating.discard(get_ident())

    def _outside_modules(self) -> bool:
        """Whether tensors that are no parameters can be the weights here, and not a model's inputs."""
        recorder = self.recorder
        recorder.backlog.catch_up()
        functional = recorder.functional_calls > self._functional_mark
        return get_ident() not in recorder.threads.calls and (
            functional or not any(call.grad for call in recorder.passes.pending)
        )

    def backward(self, /, tensors: Any = None, *args: Any, **kwargs: Any) -> Hook:
        if not self._nested():
            begun = self._begin(tensors)
            if self.recorder.operations.due:
                OPERATIONS_GUARD.run(self.recorder.operations.backward_begins, tensors)
            yield from self._differentiate()
            if self.recorder.operations.due:
                OPERATIONS_GUARD.run(self.recorder.operations.backward_done, tensors)
            self._done(*begun)

    def grad(self, /, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Hook:
        """A loss's gradient for the weights is a backward pass. One for a penalty or for the inputs is not."""
        if self._nested() or args or kwargs.get("create_graph"):
            return
        # Looking through `model.parameters()` uses it up, so torch is given what it held.
        inputs = tuple(inputs) if isinstance(inputs, Iterator) else inputs
        instead, named = Arguments((outputs, inputs), kwargs), dict(leaves(inputs))
        parameters = isinstance(inputs, (list, tuple)) and all(isinstance(item, torch.nn.Parameter) for item in inputs)
        if not parameters and not (self.recorder.may_step_by_hand() and self._outside_modules()):
            yield instead
            return
        begun = self._begin(outputs, named)
        found = yield from self._differentiate(instead)
        self._done(*begun, list(found.values() if isinstance(found, dict) else found))

    def transformed(self, function: Any, places: Any, has_aux: bool, args: Any, kwargs: Any) -> Hook:
        """torch.func's grad. It is for weights if they reach a module through functional_call, or there is none."""
        recorder = self.recorder
        if self._nested() or get_ident() in recorder.threads.calls or recorder.like_format_1:
            return
        before = recorder.functional_calls
        found, value = yield from self._differentiate()
        if recorder.functional_calls > before or (recorder.may_step_by_hand() and self._outside_modules()):
            weights = args[places] if isinstance(places, int) else [args[place] for place in places]
            begun = self._begin(value[0] if has_aux else value, dict(leaves(weights)))
            self._done(*begun, [gradient for _, gradient in leaves(found)])

    def scale(self, scaler: Any, /, *args: Any, **kwargs: Any) -> Hook:
        yield
        held = getattr(scaler, "_scale", None)  # get_scale would wait for the device.
        self._loss_scale = number_later((scaler.get_scale() if held is None else held) if scaler.is_enabled() else None)
        if scaler.is_enabled() and not self.recorder.updates:
            settings = {name: getattr(scaler, f"_{name}", None) for name in _SCALER_SETTINGS}
            self.recorder.window.detail["scaler"] = settings

    def _weights_by_hand(self, loss: Any, named: dict[str, torch.Tensor] | None) -> list[Entry]:
        if named is None:
            found = leaves_of_graph(loss)
            parameters: list[torch.Tensor] = [tensor for tensor in found if isinstance(tensor, torch.nn.Parameter)]
            found = found if not parameters and self._outside_modules() else parameters
            named = {f"tensor {place}": tensor for place, tensor in enumerate(found)}
        return [self.recorder.registry.slot(name, tensor) for name, tensor in named.items()]

    def _begin(
        self, loss: Any, named: dict[str, torch.Tensor] | None = None
    ) -> tuple[Later[Record], Streams, list[Entry]]:
        """`named` has the weights, where the script has said which it wants gradients for."""
        recorder, registry = self.recorder, self.recorder.registry
        recorder.session.open()
        recorder.threads.trainer = get_ident()
        known, live = len(registry.entries), recorder.optimizers.live()
        by_hand = self._weights_by_hand(loss, named) if recorder.may_step_by_hand() else []
        registry.note_initial(registry.entries[known:])
        recorder.settle()
        if not recorder.window.micros:
            trained = recorder.optimizers.entries()
            # Parameters cannot have changed since the forward pass, and lazy ones exist only now.
            first = [e for e in registry.fresh if e.kind == "parameter"] if not recorder.updates else []
            registry.note_initial(first or registry.entries[known:])
            if recorder.copies.due:
                recorder.window.detail["copies"] = recorder.copies.describe(registry, trained)
        recorder.events.note("backward")
        recorder.from_a_loss = all(tensor.numel() == 1 for _, tensor in leaves(loss))
        if by_hand:
            recorder.by_hand.begin(by_hand)
        holding = {stepper.number: stepper.holds_gradients() for stepper in (*live, recorder.by_hand)}
        scale, self._loss_scale, self._functional_mark = self._loss_scale, now(None), recorder.functional_calls
        described = describe_loss(loss, scale)

        def facts() -> Record:
            kept = [number for number, holds in holding.items() if holds()]
            for watched in live:
                watched.emptied = watched.emptied or watched.number not in kept
            return {"loss": described(), "kept": kept}

        return facts, Streams(), by_hand

    def _done(
        self, facts: Later[Record], streams: Streams, by_hand: list[Entry], returned: list[Any] | None = None
    ) -> None:
        recorder, registry = self.recorder, self.recorder.registry
        window, live = recorder.window, recorder.optimizers.live()
        recorder.loads.confirm(registry)
        micro: Record = {}
        calls: list[Call] = []
        until, outside_models = next(CLOCK), recorder.outside_models

        def describe() -> None:
            calls.extend(recorder.passes.behind_backward(until))
            if calls:
                recorder.finish.sources = [batch.source for call in calls for batch in call.batches]
                micro.update(describe_forward(calls, outside_models, registry.module_names, streams))
            elif recorder.compiled and not recorder.updates:
                recorder.miss_compiled_step()
            micro.update(facts())

        recorder.backlog.add(describe)
        if recorder.config.for_replay:
            if not recorder.config.measures:
                micro["raw"] = {w.number: describe_stage(registry.read(w.entries(), gradients=True)) for w in live}
            micro.update(recorder.intervention.backward_done(calls, recorder.optimizers.entries()))
        if by_hand:
            recorder.by_hand.take_gradients(by_hand, returned)
        window.probes = {watched.number: watched.gradient_probe() for watched in filter(recorder.reads, live)}
        window.add(micro, recorder.backlog)
        recorder.between_batches()
        if window.inside_backward:
            recorder.close(recorder.optimizers.together(window.inside_backward), window.gradients_so_far)

    def clip(self, kind: str, /, *args: Any, **kwargs: Any) -> Hook:
        recorder = self.recorder
        recorder.events.note("clip")
        if not recorder.window.clip:  # A script may clip each of its models in turn. The first sees them all unclipped.
            recorder.intervention.clipping()
            limit: Any = args[1] if len(args) > 1 else kwargs.get("max_norm", kwargs.get("clip_value"))
            before = self._before_clipping()
            recorder.window.clip = {"kind": kind, "limit": float(limit), "where": context.where(), "before": before}
        norm = yield
        norm = args[2] if norm is None and len(args) > 2 else norm  # clip_grads_with_norm_ is given it.
        if recorder.window.clip and type(norm) is torch.Tensor and "norm" not in recorder.window.clip:
            recorder.window.clip["norm"] = later(norm.detach(), float)

    def _before_clipping(self) -> dict[int, Later[str]]:
        """A digest of each optimizer's gradients."""
        before: dict[int, Later[str]] = {}
        for watched in filter(self.recorder.reads, self.recorder.optimizers.live()):
            gradients = {entry: grad for entry in watched.entries() if (grad := entry.grad) is not None}
            with contextlib.suppress(Unreadable):
                found = digests_later(list(gradients.values()))
                before[watched.number] = functools.partial(_joint, list(gradients), found)
        return before


def _joint(entries: list[Entry], found: Later[list[int]]) -> str:
    return joint_digest(dict(zip(entries, found())))
