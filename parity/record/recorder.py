"""Gathers forward passes, backward passes and an optimizer step into the record of one update."""

from __future__ import annotations

from typing import Any

import torch

from ..trace.format import Record, hexed
from . import context
from .companion import Companion
from .digest.digests import Unreadable, digests, probe
from .observe.calls import Call, Modes, describe_forward
from .observe.census import Census, Entry, Model
from .observe.evaluation import Evaluation
from .observe.loaders import Batch, Loaders, Pass
from .observe.losses import describe_loss
from .observe.optimizers import Optimizers, Watched
from .observe.randomness import Streams
from .session import Session

# Passes without gradients wait this long to show whether they were part of a training step, as a teacher's are.
_LOOKBACK = 16
_MAX_MICRO_BATCHES = 4096


def _probe(tensors: list[torch.Tensor]) -> str | None:
    try:
        return hexed(probe(tensors))
    except Unreadable:
        return None


class Recorder:
    def __init__(self, settings: Record) -> None:
        self.settings, self.session = settings, Session(settings)
        self.blind: set[str] = set()
        self.census, self.loaders, self.optimizers = Census(self.blind), Loaders(), Optimizers()
        self.companion = Companion()
        self.updates = 0
        self.micros: list[Record] = []
        self.compiled: list[str] = []
        self.seeds: list[Record] = []
        self.setup: Record = {}
        self.ended = False
        self._pending: list[Call] = []
        self._evaluation = Evaluation(bool(settings.get("list_batches")))
        self._loose, self._since, self._turn = Modes(), Streams(), 0
        self._window: Record = {}
        self._raw: dict[int, str | None] = {}
        self._last_weights: tuple[list[Entry], str | None] | None = None

    # Data and forward passes

    def fetched(self, source: Pass, iterator: Any, value: Any) -> Any:
        value, indices, replay = self.companion.fetched(source, iterator, value, source.next_indices())
        source.waiting.append(Batch(source, value, indices, replay))
        source.position += 1
        self.between_batches()
        return value

    def between_batches(self) -> None:
        self.companion.between_batches()
        self._since, self._loose = Streams(), Modes()
        self.session.pulse(self.updates)

    def meet(self, module: torch.nn.Module) -> Model:
        """Take in a module that is called from outside any other, after the module that it is part of, if any."""
        known = len(self.census.entries)
        for owner in context.callers():
            whole = not is_wrapper(owner)
            if whole and not self.census.known(owner) and any(inner is module for inner in owner.modules()):
                self.census.adopt(owner)
        model = self.census.adopt(module)
        if model.weighted:
            for watched in self.optimizers.live():
                for parameter in watched.parameters():
                    self.census.parameter(parameter)
        self._note_initial(self.census.entries[known:])
        return model

    def saving(self, module: torch.nn.Module) -> None:
        """A model that is never called, such as a running average, shows itself only when its state is asked for."""
        if self.updates and not self.census.known(module) and any(map(self.census.is_new, module.parameters())):
            self.meet(module)

    def _note_initial(self, entries: list[Entry]) -> None:
        if entries:
            self.companion.starting_values(entries)
            self.census.note_initial(entries)

    def ran_loose(self, module: torch.nn.Module) -> None:
        if not hasattr(module, "reduction"):  # A loss function's train flag means nothing.
            self._loose.note(module)

    def calling(self, model: Model, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> Call:
        if torch.is_grad_enabled():
            if not model.trained_on and not self.updates and not self.micros:
                # Again, since a script may try its model before it loads weights into it.
                self._note_initial(model.entries)
            model.trained_on = True
            self._look_for_edits()
        self.companion.calling(torch.is_grad_enabled())
        call = Call(model, module, args, kwargs, self._since)
        call.batches = self.loaders.take({field.digest for field in call.inputs})
        self._turn += bool(call.batches)
        call.turn = self._turn
        return call

    def _look_for_edits(self) -> None:
        if self._last_weights:
            entries, then = self._last_weights
            now, self._last_weights = _probe([entry.tensor for entry in entries]), None
            self._window["edited"] = now if now != then else None

    def called(self, call: Call, output: Any) -> None:
        self.companion.called(call, call.finish(output))
        self._pending.append(call)
        if len(self._pending) > _LOOKBACK and not self._pending[-_LOOKBACK - 1].grad:
            self._evaluation.add(self._pending.pop(-_LOOKBACK - 1))
        self.session.pulse(self.updates)

    # Backward passes

    def backward_begins(self, tensors: Any) -> tuple[Record, Streams]:
        self.session.open(True, self.setup)
        known, live = len(self.census.entries), self.optimizers.live()
        if not self.micros:
            for watched in live:
                watched.entries(self.census)
            # Parameters cannot have changed since the forward pass, and lazy ones exist only now.
            first = [e for e in self.census.fresh if e.kind == "parameter"] if not self.updates else []
            self.census.note_initial(first or self.census.entries[known:])
        kept = [watched.number for watched in live if watched.holds_gradients()]
        return {"loss": describe_loss(tensors), "kept": kept}, Streams()

    def backward_done(self, micro: Record, streams: Streams) -> None:
        used = [call for call in self._pending if call.reached]
        models = {call.model for call in used}
        calls: list[Call] = []
        rest: list[Call] = []
        for call in self._pending:
            helper = not call.reached and not any(map(call.model.holds, models)) and call.shares_data_with(used)
            (calls if call.reached or helper else rest).append(call)
        # A later pass with gradients may still get its own backward pass. The others were evaluation.
        later = self._pending[self._pending.index(used[-1]) :] if used else self._pending
        self._pending = [call for call in rest if call.grad and call in later]
        for call in rest:
            if call not in self._pending:
                self._evaluation.add(call)
        if calls:
            micro = describe_forward(calls, self._loose, self.census.module_names, streams) | micro
        elif self.compiled and not self.updates:
            self.blind.add(f"the compiled function {self.compiled[-1]}")
        live = self.optimizers.live()
        if self.settings.get("exact_gradients"):
            entries = list({entry: None for watched in live for entry in watched.entries(self.census)})
            micro["raw"] = {
                str(w.number): self.census.stage(self.census.read(w.entries(self.census), True), False) for w in live
            }
            micro.update(self.companion.backward_done(calls, entries))
        self._raw = {watched.number: self._gradient_probe(watched) for watched in live}
        if len(self.micros) < _MAX_MICRO_BATCHES:
            self.micros.append(micro)
        self._window.pop("clip", None)
        self.between_batches()

    def _gradient_probe(self, watched: Watched) -> str | None:
        return _probe([p.grad for p in watched.parameters() if p.grad is not None and p.requires_grad])

    def clipping(self, kind: str, limit: Any) -> None:
        if "clip" in self._window:
            return
        before = {}
        for watched in self.optimizers.live():
            entries = [entry for entry in watched.entries(self.census) if entry.tensor.grad is not None]
            try:
                found = digests([entry.tensor.grad for entry in entries])  # type: ignore[misc]
            except Unreadable:
                continue
            before[watched.number] = self.census.joint_digest({e.number: digest for e, digest in zip(entries, found)})
        self._window["clip"] = {"kind": kind, "limit": float(limit), "where": context.where(), "before": before}

    def clipped(self, norm: Any) -> None:
        if "clip" in self._window and type(norm) is torch.Tensor:
            self._window["clip"].setdefault("norm", norm)

    # Updates

    def stepping(self, optimizer: Any) -> None:
        """The gradients are final: any closure has run."""
        self.session.open(True, self.setup)
        watched, known = self.optimizers.watch(optimizer), len(self.census.entries)
        entries = watched.entries(self.census)
        self.census.note_initial([entry for entry in self.census.entries[known:] + entries if entry.initial is None])
        stage = self.census.stage(self.census.read(entries, gradients=True), changed_only=False)
        raw = self._raw.get(watched.number)
        stage.update(probe=raw, changed=self._gradient_probe(watched) != raw)
        if clip := self._window.get("clip"):
            norm = float(clip["norm"]) if "norm" in clip else None
            stage["clip"] = clip | {"before": clip["before"].get(watched.number), "norm": norm}
        self._window["gradients"] = stage
        if "optimizer" not in self._window:  # LBFGS comes here after each call of its closure.
            self._window["optimizer"] = watched.describe(self.census, len(self.optimizers.live()))
        self.companion.stepping(entries)

    def stepped(self, optimizer: Any, skipped: bool) -> bool:
        """Writes the update. Returns whether the script should end here."""
        watched = self.optimizers.watch(optimizer)
        entries, census = watched.entries(self.census), self.census
        for micro in self.micros:
            micro["kept"] = watched.number in micro["kept"]
            if "raw" in micro:
                micro["raw"] = micro["raw"].get(str(watched.number))
        record = {
            "update": self.updates + 1,
            "tensors": census.describe_fresh(),
            "seeds": self.seeds,
            "edited": self._window.get("edited"),
            "micro": self.micros,
            "gradients": self._window["gradients"],
            "optimizer": self._window["optimizer"],
            "skipped": skipped,
            "weights": census.stage(census.read(entries), changed_only=True),
            "buffers": census.stage(census.read(census.buffers), changed_only=True) if census.buffers else None,
        }
        record.update(self.companion.stepped(entries + census.buffers))
        self._write_evaluation()
        self.session.open(True, self.setup).write("update", {k: v for k, v in record.items() if v or k == "micro"})
        self.updates, self.micros, self.seeds, self._window = self.updates + 1, [], [], {}
        self._last_weights = entries, _probe([entry.tensor for entry in entries])
        self.between_batches()
        return self.updates == self.settings.get("max_steps") or self.companion.stops()

    def _write_evaluation(self) -> None:
        if self._evaluation.calls and self.session.writer:
            self.session.writer.write("evaluation", {"update": self.updates, **self._evaluation.describe()})
            self._evaluation = Evaluation(self._evaluation.batches is not None)

    def end(self, ending: str) -> None:
        """`ending` is "finished", "stopped", or the name of the exception that ended the script."""
        if self.ended or not (self.session.writer or self._pending or self.blind or self.compiled):
            return
        self.ended = True
        writer = self.session.open(False, self.setup)
        for call in self._pending if ending != "stopped" else []:
            self._evaluation.add(call)
        self._write_evaluation()
        if self.compiled and not self.updates:
            self.blind.add(f"the compiled function {self.compiled[-1]}")
        record = {"updates": self.updates, "ending": ending, "backward_passes_left": len(self.micros)}
        record.update(tensors=self.census.describe_fresh(), weights=self.census.final(), versions=context.versions())
        writer.write("end", record | {"blind": sorted(self.blind)})
        self.session.pulse(self.updates, ending)


def is_wrapper(module: torch.nn.Module) -> bool:
    """Whether a call of this module only passes through to the real model, or to a step that calls it."""
    name = type(module).__name__
    return isinstance(module, torch.nn.parallel.DistributedDataParallel) or name == "_FabricModule"


def is_redirected(module: torch.nn.Module) -> bool:
    """Under DDP, Lightning calls its module with `forward` swapped for the training or validation step."""
    return "forward" in vars(module) and hasattr(module, "training_step")
