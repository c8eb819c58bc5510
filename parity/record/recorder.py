"""What is known of the process so far, and the writing of its records."""

from __future__ import annotations

import os
import sys
from typing import Any

import torch

from ..trace.format import Record, Summary
from . import context
from .companion import Companion
from .config import RecordConfig
from .devices import PLACEMENT
from .digest.shards import splits_layers
from .digest.summaries import SCHEME, probe
from .digest.transfers import Later, now
from .finish import Finish
from .observe.by_hand import ByHand
from .observe.calls import Modes
from .observe.census import Census, Model
from .observe.copies import Copies
from .observe.entries import Entry
from .observe.events import Events
from .observe.loaders import Batch, Loaders, Pass
from .observe.models import has_packed_weights, is_wrapper
from .observe.noise import first_draws
from .observe.operations import GUARD, Operations
from .observe.optimizers import Optimizers, Stepper
from .observe.passes import Passes
from .observe.randomness import Streams
from .observe.saves import Saves, describe_saved
from .observe.signs import Loads
from .observe.threads import Threads
from .observe.window import Window
from .session import Session


class Recorder:
    def __init__(self, config: RecordConfig) -> None:
        self.config, self.session = config, Session(config)
        self.like_format_1 = config.like_format == 1
        """For a format 1 baseline: count updates and evaluations as its recorder did."""
        self.only_predicts = config.inference
        self.max_steps = config.max_steps
        self.blind: set[str] = set()
        self.census, self.loaders, self.optimizers = Census(self.blind), Loaders(), Optimizers(not self.like_format_1)
        self.window = Window()
        self.passes = Passes(config.for_replay, self.only_predicts, self.like_format_1)
        self.threads, self.companion = Threads(all_train=self.like_format_1), Companion(self)
        self.finish, self.loads, self.copies = Finish(), Loads(), Copies()
        self.events, self.operations = Events(), Operations(config.operations)
        self.updates = self.functional_calls = 0
        self.compiled: list[str] = []
        self.inductor: str | None = None
        """Where the default compiler was asked for."""
        self.setup: Record = {}
        self.due_to_stop = self.ended = False
        self.by_hand, self.saves = ByHand(), Saves()
        self.loose, self.since = Modes(), Streams()
        self.last_weights: tuple[list[Entry], Later[str | None]] | None = None

    # Data and models

    def fetched(self, source: Pass, iterator: Any, value: Any) -> Any:
        value, indices, replay = self.companion.fetched(source, iterator, value, source.next_indices())
        source.waiting.append(Batch(source, value, indices, replay, self.config.for_replay))
        source.position += 1
        self.operations.digesting = True
        self.between_batches()
        return value

    def between_batches(self) -> None:
        self.companion.between_batches()
        self.since, self.loose = Streams(), Modes()
        self.session.pulse(self.updates)

    def meet(self, module: torch.nn.Module, hollow: bool = False) -> Model:
        """Take in a module that is called from outside any other, after the module that it is part of, if any."""
        known = len(self.census.entries)
        for owner in context.callers():
            whole = not is_wrapper(owner)
            if whole and not self.census.known(owner) and any(inner is module for inner in owner.modules()):
                self.census.adopt(owner)
        model = self.census.adopt(module, hollow)
        if splits_layers(module):
            self.setup["tensor parallel"] = True
        if model.weighted:
            for watched in self.optimizers.live():
                for parameter in watched.parameters():
                    self.census.parameters(parameter)
        elif not self.like_format_1:
            model.weighted = has_packed_weights(module)
        self.note_initial(self.census.entries[known:])
        return model

    def note_initial(self, entries: list[Entry]) -> None:
        if entries:
            PLACEMENT.note([entry.tensor for entry in entries if entry.kind == "parameter"])
            self._choose_scheme()
            self.census.note_draws(entries)
            self.companion.starting_values(entries)
            self.census.note_initial(entries)

    def _choose_scheme(self) -> None:
        """By where the model is, until the trace is begun."""
        own = "xxh3" if PLACEMENT.kind in (None, "cpu") else "folded"
        asked = self.config.scheme or os.environ.get("PARITY_DIGESTS")
        name = asked if asked in ("xxh3", "folded") else own
        if name != SCHEME.name and not self.session.writer:
            SCHEME.name = name
            self.census.note_initial([entry for entry in self.census.entries if entry.initial])

    # Updates

    def may_step_by_hand(self) -> bool:
        return not self.like_format_1 and not self.optimizers.live()

    def settle(self) -> None:
        """Write the update that the script has made by hand since its last backward pass, if it has."""
        if self.window.micros and self.may_step_by_hand() and self.by_hand.has_stepped(self.census):
            self.close(self.by_hand, self.by_hand.close())

    def close(self, stepper: Stepper, gradients: dict[int, Summary]) -> None:
        """For an update whose step is known only once it is over."""
        self.window.step = {
            "gradients": now(self.census.stage(gradients, changed_only=False) | {"probe": None, "changed": False}),
            "optimizer": stepper.describe(self.census, 1),
            "unusual": True,
        }
        self.write_update(stepper, skipped=False)

    def write_update(self, stepper: Stepper, skipped: bool) -> None:
        window, entries, census = self.window, stepper.entries(self.census), self.census
        weights, buffers = census.read_later(entries), census.read_later(census.buffers) if census.buffers else None
        for micro in window.micros:
            micro["kept"] = stepper.number in micro["kept"]
            if "raw" in micro:
                micro["raw"] = micro["raw"].get(stepper.number)
        leaked, stepper.emptied = stepper.emptied and any(micro["kept"] for micro in window.micros[:1]), False
        once = {} if self.updates else {"missed_loads": self.loads.missed}
        detail = {key: value for key, value in {"leaked": leaked, **once}.items() if value} | window.detail
        detail.update(self.events.take(stepper.number))
        record = {
            "update": self.updates + 1,
            "detail": detail | ({"compiled": self.inductor} if self._compiler_draws() else {}),
            "tensors": census.describe_fresh(),
            "seeds": window.seeds,
            "edited": window.edited(),
            "micro": window.micros,
            "later": window.later(),
            **window.step,
            "gradients": window.step["gradients"]() if "gradients" in window.step else None,
            "skipped": skipped,
            "weights": census.stage(weights(), changed_only=True),
            "buffers": buffers and census.stage(buffers(), changed_only=True),
        }
        record.update(self.companion.stepped(entries + census.buffers))
        self._write_between()
        self.session.open(True, self.setup).write("update", {k: v for k, v in record.items() if v or k == "micro"})
        self.updates, self.window = self.updates + 1, Window()
        self.operations.begin(self.updates + 1)
        self.last_weights = entries, probe([entry.tensor for entry in entries])
        self.between_batches()
        last = self.updates == self.max_steps
        if last and self.config.finish and not record.get("unusual"):
            self.end_training()
        else:
            self.due_to_stop = last or self.companion.stops()

    def begin_afresh(self) -> None:
        """Forget the updates so far: the weights as they are now become the starting ones."""
        self.session.begin_afresh()
        self.updates, self.events, self.census.fresh = 0, Events(), list(self.census.entries)
        for watched in self.optimizers.live():
            watched.begin_afresh()
        self.note_initial(self.census.entries)
        self.last_weights = None
        self.between_batches()

    def _compiler_draws(self) -> bool:
        config = sys.modules.get("torch._inductor.config")
        return self.inductor is not None and not getattr(config, "fallback_random", False)

    def end_training(self) -> None:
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
            self.saves.add(path, {"where": context.where(), "passes": len(self.window.micros), **found})
            self.copies.due = True
            self.optimizers.state_is_due()

    def _write_between(self) -> None:
        writer = self.session.open(True, self.setup)
        if evaluation := self.passes.take_evaluation():
            writer.write("evaluation", {"update": self.updates, **evaluation})
        for save in self.saves.take():
            writer.write("saved", {"update": self.updates, **save})

    def miss_compiled_step(self) -> None:
        self.blind.add(f"the compiled function {self.compiled[-1]} (diff --equivalent can compare it)")

    def end(self, ending: str) -> None:
        """`ending` is "finished", "stopped", or the name of the exception that ended the script."""
        if self.ended or not (self.session.writer or self.passes.pending or self.blind or self.compiled):
            return
        self.ended = True
        writer = self.session.open(False, self.setup)
        if ending != "stopped" or self.only_predicts:
            self.passes.flush()
        self._write_between()
        if self.compiled and not self.updates:
            self.miss_compiled_step()
        self.loads.confirm(self.census)
        GUARD.run(self.operations.note_writers, self.census.entries)
        record = {
            "updates": self.updates,
            "detail": {
                "missed_loads": self.loads.missed,
                "evaluated": self.passes.loaders.describe(),
                "first_draws": first_draws(self.config, self.passes.loaders.training),
            },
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
