"""Gathers forward passes, backward passes and an optimizer step into the record of one update."""

from __future__ import annotations

from threading import get_ident
from typing import Any

import torch

from ..trace.format import MAX_LAYERS, Record, Summary, hexed
from . import context
from .companion import Companion
from .digest.digests import Unreadable, digests, probe
from .finish import Finish
from .observe.by_hand import ByHand, leaves_of_graph
from .observe.calls import Call, Modes, describe_forward
from .observe.census import Census, Entry, Model
from .observe.loaders import Batch, Loaders, Pass
from .observe.losses import describe_loss
from .observe.models import has_packed_weights, is_wrapper
from .observe.optimizers import Optimizers, Stepper
from .observe.passes import Passes
from .observe.randomness import Streams
from .observe.saves import describe_saved
from .observe.threads import Threads
from .observe.window import Window
from .session import Session


def _probe(tensors: list[torch.Tensor]) -> str | None:
    try:
        return hexed(probe(tensors))
    except Unreadable:
        return None


def _gradient_probe(stepper: Stepper) -> str | None:
    return _probe([p.grad for p in stepper.parameters() if p.grad is not None and p.requires_grad])


class Recorder:
    def __init__(self, settings: Record) -> None:
        self.settings, self.session = settings, Session(settings)
        self.like_format_1 = settings.get("like_format") == 1
        """For a format 1 baseline: count updates and evaluations as its recorder did."""
        self._only_predicts = bool(settings.get("inference"))
        self.blind: set[str] = set()
        self.census, self.loaders, self.optimizers = Census(self.blind), Loaders(), Optimizers()
        self.window, self.passes = Window(), Passes(bool(settings.get("for_replay")), self._only_predicts)
        self.threads, self.companion = Threads(all_train=self.like_format_1), Companion()
        self.finish = Finish()
        self.updates = self.functional_calls = self._predictions = self._layers = 0
        self.loss_scale: float | None = None
        self.compiled: list[str] = []
        self.setup: Record = {}
        self.due_to_stop = self.ended = False
        self._by_hand, self._saves = ByHand(), list[Record]()
        self._loose, self._since, self._turn = Modes(), Streams(), 0
        self._functional_mark = 0
        self._last_weights: tuple[list[Entry], str | None] | None = None

    # Data and forward passes

    def fetched(self, source: Pass, iterator: Any, value: Any) -> Any:
        value, indices, replay = self.companion.fetched(source, iterator, value, source.next_indices())
        source.waiting.append(Batch(source, value, indices, replay, bool(self.settings.get("for_replay"))))
        source.position += 1
        self.between_batches()
        return value

    def between_batches(self) -> None:
        self.companion.between_batches()
        self._since, self._loose = Streams(), Modes()
        self.session.pulse(self.updates)

    def meet(self, module: torch.nn.Module, hollow: bool = False) -> Model:
        """Take in a module that is called from outside any other, after the module that it is part of, if any."""
        known = len(self.census.entries)
        for owner in context.callers():
            whole = not is_wrapper(owner)
            if whole and not self.census.known(owner) and any(inner is module for inner in owner.modules()):
                self.census.adopt(owner)
        model = self.census.adopt(module, hollow)
        if model.weighted:
            for watched in self.optimizers.live():
                for parameter in watched.parameters():
                    self.census.parameter(parameter)
        elif not self.like_format_1:
            model.weighted = has_packed_weights(module)
        self._note_initial(self.census.entries[known:])
        return model

    def _note_initial(self, entries: list[Entry]) -> None:
        if entries:
            self.census.note_draws(entries)
            self.companion.starting_values(entries)
            self.census.note_initial(entries)

    def calling(self, model: Model, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> Call | None:
        if not model.weighted:
            if not hasattr(module, "reduction"):  # A loss function's train flag means nothing.
                self._loose.note(module)
            return None
        self.settle()
        if torch.is_grad_enabled():
            if not model.trained_on and not self.updates and not self.window.micros:
                # Again, since a script may try its model before it loads weights into it.
                self._note_initial(model.entries)
            model.trained_on = True
            self._look_for_edits()
        self.companion.calling(torch.is_grad_enabled())
        call = Call(model, module, args, kwargs, self._since)
        call.batches = self.loaders.take({field.digest for field in call.inputs})
        self._turn += bool(call.batches)
        call.turn = self._turn
        if self._describes_layers(call):
            call.names = self.census.module_names
        return call

    def _describes_layers(self, call: Call) -> bool:
        at = self.settings.get("layers_at")
        if self._only_predicts:
            return at == self._predictions + 1
        # A first start does not slow a whole evaluation for the sake of a teacher's layers.
        wanted = call.grad or self.settings.get("rerun") or self.settings.get("for_replay")
        return at == self.updates + 1 and bool(wanted) and self._layers < MAX_LAYERS

    def calling_aside(self, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> Call | None:
        if next(module.parameters(), None) is None:
            return None
        call = Call(Model(module, []), module, args, kwargs, self._since)
        call.aside = True
        return call

    def _look_for_edits(self) -> None:
        if self._last_weights:
            entries, then = self._last_weights
            now, self._last_weights = _probe([entry.tensor for entry in entries]), None
            self.window.edited = now if now != then else None

    def called(self, call: Call, module: torch.nn.Module, output: Any) -> None:
        outputs = call.finish(module, output)
        if call.aside:
            self.passes.aside.add(call)
            return
        self.companion.called(call, outputs)
        self.passes.add(call)
        self._layers += len(call.layers.get("forward", ())) if call.grad else 0
        self.session.called(self.updates)
        if self._only_predicts:
            self.session.open(True, self.setup)
            self._predictions += 1
            self.due_to_stop = self._predictions == self.settings.get("max_steps")

    # Backward passes

    def may_step_by_hand(self) -> bool:
        return not self.like_format_1 and not self.optimizers.live()

    def outside_modules(self) -> bool:
        """Whether tensors that are no parameters can be the weights here, and not a model's inputs."""
        functional = self.functional_calls > self._functional_mark
        return get_ident() not in self.threads.calls and (functional or not any(c.grad for c in self.passes.pending))

    def _weights_by_hand(self, loss: Any, named: dict[str, torch.Tensor] | None) -> list[Entry]:
        if named is None:
            found = leaves_of_graph(loss)
            parameters: list[torch.Tensor] = [tensor for tensor in found if isinstance(tensor, torch.nn.Parameter)]
            found = found if not parameters and self.outside_modules() else parameters
            named = {f"tensor {place}": tensor for place, tensor in enumerate(found)}
        return [self.census.slot(name, tensor) for name, tensor in named.items()]

    def backward_begins(
        self, loss: Any, named: dict[str, torch.Tensor] | None = None
    ) -> tuple[Record, Streams, list[Entry]]:
        """`named` has the weights, where the script has said which it wants gradients for."""
        self.session.open(True, self.setup)
        self.threads.trainer = get_ident()
        known, live = len(self.census.entries), self.optimizers.live()
        by_hand = self._weights_by_hand(loss, named) if self.may_step_by_hand() else []
        self.census.note_initial(self.census.entries[known:])
        self.settle()
        if not self.window.micros:
            for watched in live:
                watched.entries(self.census)
            # Parameters cannot have changed since the forward pass, and lazy ones exist only now.
            first = [e for e in self.census.fresh if e.kind == "parameter"] if not self.updates else []
            self.census.note_initial(first or self.census.entries[known:])
        self._by_hand.begin(self.census, by_hand)
        kept = [stepper.number for stepper in (*live, self._by_hand) if stepper.holds_gradients()]
        scale, self.loss_scale, self._functional_mark = self.loss_scale, None, self.functional_calls
        return {"loss": describe_loss(loss, scale), "kept": kept}, Streams(), by_hand

    def backward_done(
        self, micro: Record, streams: Streams, by_hand: list[Entry], returned: list[Any] | None = None
    ) -> None:
        window, live = self.window, self.optimizers.live()
        if calls := self.passes.behind_backward():
            self.finish.sources = [batch.source for call in calls for batch in call.batches]
            micro = describe_forward(calls, self._loose, self.census.module_names, streams) | micro
        elif self.compiled and not self.updates:
            self.blind.add(f"the compiled function {self.compiled[-1]}")
        if self.settings.get("for_replay"):
            entries = list({entry: None for watched in live for entry in watched.entries(self.census)})
            micro["raw"] = {
                w.number: self.census.stage(self.census.read(w.entries(self.census), True), False) for w in live
            }
            micro.update(self.companion.backward_done(calls, entries))
        self._by_hand.take_gradients(self.census, by_hand, returned)
        window.probes = {watched.number: _gradient_probe(watched) for watched in live}
        window.add(micro)
        self.between_batches()
        if window.inside_backward:
            self._close(self.optimizers.together(window.inside_backward), window.inside_gradients)

    def clipping(self, kind: str, limit: Any) -> None:
        if self.window.clip:
            return
        before = {}
        for watched in self.optimizers.live():
            entries = [entry for entry in watched.entries(self.census) if entry.tensor.grad is not None]
            try:
                found = digests([entry.tensor.grad for entry in entries])  # type: ignore[misc]
            except Unreadable:
                continue
            before[watched.number] = self.census.joint_digest({e.number: digest for e, digest in zip(entries, found)})
        self.window.clip = {"kind": kind, "limit": float(limit), "where": context.where(), "before": before}

    def clipped(self, norm: Any) -> None:
        if self.window.clip and type(norm) is torch.Tensor:
            self.window.clip.setdefault("norm", norm)

    # Updates

    def stepping(self, optimizer: Any) -> None:
        """The gradients are final: any closure has run."""
        self.session.open(True, self.setup)
        window, watched, known = self.window, self.optimizers.watch(optimizer), len(self.census.entries)
        entries = watched.entries(self.census)
        self.census.note_initial([entry for entry in self.census.entries[known:] + entries if entry.initial is None])
        stage = self.census.stage(self.census.read(entries, gradients=True), changed_only=False)
        raw = window.probes.get(watched.number)
        stage.update(probe=raw, changed=_gradient_probe(watched) != raw)
        if clip := window.clip:
            norm = float(clip["norm"]) if "norm" in clip else None
            stage["clip"] = clip | {"before": clip["before"].get(watched.number), "norm": norm}
        window.step["gradients"] = stage
        if "optimizer" not in window.step:  # LBFGS comes here after each call of its closure.
            window.step["optimizer"] = watched.describe(self.census, len(self.optimizers.live()))
            window.step["state"] = watched.state_if_due(self.census)
        self.companion.stepping(entries)

    def stepped(self, optimizer: Any, skipped: bool) -> None:
        if self.finish.begun:
            self._end_training()
            return
        watched = self.optimizers.watch(optimizer)
        watched.stepped()
        self._write_update(watched, skipped)

    def stepping_inside_backward(self, optimizer: Any) -> None:
        """All the steps inside one backward pass make one update."""
        watched = self.optimizers.watch(optimizer)
        watched.stepped()
        self.window.inside_backward.append(watched)
        self.window.inside_gradients.update(self.census.read(watched.entries(self.census), gradients=True))

    def settle(self) -> None:
        """Write the update that the script has made by hand since its last backward pass, if it has."""
        if self.window.micros and self.may_step_by_hand() and self._by_hand.has_stepped(self.census):
            self._close(self._by_hand, self._by_hand.close())

    def _close(self, stepper: Stepper, gradients: dict[int, Summary]) -> None:
        """For an update whose step is known only once it is over."""
        self.window.step = {
            "gradients": self.census.stage(gradients, changed_only=False) | {"probe": None, "changed": False},
            "optimizer": stepper.describe(self.census, 1),
            "unusual": True,
        }
        self._write_update(stepper, skipped=False)

    def _write_update(self, stepper: Stepper, skipped: bool) -> None:
        window, entries, census = self.window, stepper.entries(self.census), self.census
        for micro in window.micros:
            micro["kept"] = stepper.number in micro["kept"]
            if "raw" in micro:
                micro["raw"] = micro["raw"].get(stepper.number)
        record = {
            "update": self.updates + 1,
            "tensors": census.describe_fresh(),
            "seeds": window.seeds,
            "edited": window.edited,
            "micro": window.micros,
            "later": window.later(),
            **window.step,
            "skipped": skipped,
            "weights": census.stage(census.read(entries), changed_only=True),
            "buffers": census.stage(census.read(census.buffers), changed_only=True) if census.buffers else None,
        }
        record.update(self.companion.stepped(entries + census.buffers))
        self._write_between()
        self.session.open(True, self.setup).write("update", {k: v for k, v in record.items() if v or k == "micro"})
        self.updates, self.window = self.updates + 1, Window()
        self._last_weights = entries, _probe([entry.tensor for entry in entries])
        self.between_batches()
        last = self.updates == self.settings.get("max_steps")
        if last and self.settings.get("finish") and not record.get("unusual"):
            self._end_training()
        else:
            self.due_to_stop = last or self.companion.stops()

    def _end_training(self) -> None:
        self.finish.end_training()
        self.due_to_stop = self.finish.gave_up

    # What a run leaves behind

    def state_asked(self, module: torch.nn.Module) -> None:
        """A model that is never called, such as a running average, shows itself only when its state is asked for."""
        if self.updates and not self.census.known(module) and any(map(self.census.is_new, module.parameters())):
            self.meet(module)

    def saved(self, value: Any, path: str | None) -> None:
        self.settle()
        found = describe_saved(value)
        if found["tensors"] or found["unread"]:
            self._saves.append({"update": self.updates, "file": context.shown(path), "where": context.where(), **found})

    def _write_between(self) -> None:
        writer = self.session.open(True, self.setup)
        if evaluation := self.passes.take_evaluation():
            writer.write("evaluation", {"update": self.updates, **evaluation})
        for save in self._saves:
            writer.write("saved", save)
        self._saves = []

    def end(self, ending: str) -> None:
        """`ending` is "finished", "stopped", or the name of the exception that ended the script."""
        if self.ended or not (self.session.writer or self.passes.pending or self.blind or self.compiled):
            return
        self.ended = True
        writer = self.session.open(False, self.setup)
        if ending != "stopped" or self._only_predicts:
            self.passes.flush()
        self._write_between()
        if self.compiled and not self.updates:
            self.blind.add(f"the compiled function {self.compiled[-1]}")
        record = {
            "updates": self.updates,
            "ending": ending,
            "cut": self.finish.begun,
            "backward_passes_left": len(self.window.micros),
            "unused": self.window.unused(),
            "aside": {"update": self.updates, **self.passes.aside.describe()} if self.passes.aside.calls else None,
            "tensors": self.census.describe_fresh(),
            "weights": self.census.final(),
            "states": self.optimizers.final_states(self.census),
            "versions": context.versions(),
            "blind": sorted(self.blind),
        }
        writer.write("end", record)
        self.session.pulse(self.updates, ending)
