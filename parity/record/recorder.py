"""What is known of the process so far, and the writing of its records."""

from __future__ import annotations

import os
import sys
from typing import Any

import torch

from ..trace.format import UNREAD, Record, Summary
from . import context
from .config import RecordConfig
from .devices import PLACEMENT
from .digest.fields import leaves
from .digest.shards import splits_layers
from .digest.sketches import SUMS
from .digest.summaries import SCHEME, probe
from .digest.tensors import Later, now
from .digest.transfers import Backlog
from .finish import Finish
from .intervention import Intervention
from .observe.calls import TrainFlags
from .observe.checkpoints import Loads, Saves, describe_saved
from .observe.copies import Copies
from .observe.entries import Entry, Model, has_packed_weights, is_wrapper
from .observe.evaluation import Passes
from .observe.loaders import FetchedBatch, LoaderPass, Loaders
from .observe.operations import OPERATIONS_GUARD, Operations
from .observe.optimizers import ByHand, Optimizers, Stepper
from .observe.randomness import Streams, first_draws
from .observe.registry import TensorRegistry, describe_stage
from .observe.window import Events, Threads, Window
from .session import Session
from .widening import Widening


class Recorder:
    def __init__(self, config: RecordConfig) -> None:
        self.config, self.session = config, Session(config)
        self.like_format_1 = config.like_format == 1
        """For a format 1 baseline: count updates and evaluations as its recorder did."""
        self.max_steps = config.max_steps
        self.blind: set[str] = set()
        self.registry, self.loaders, self.window = TensorRegistry(self.blind), Loaders(), Window()
        self.optimizers = Optimizers(self.registry, sees_through=not self.like_format_1)
        self.passes = Passes(config.for_replay, self.config.inference, self.like_format_1)
        self.threads, self.intervention = Threads(all_train=self.like_format_1), Intervention(self)
        self.finish, self.loads, self.copies = Finish(), Loads(), Copies()
        self.backlog = Backlog()
        self.events, self.operations = Events(), Operations(config.operations)
        self.widening = Widening(draws_in_float32=config.widen == "float32") if config.widen else None
        SUMS.dtype = torch.float64 if config.widen == "float64" else torch.float32
        self.updates = self.functional_calls = 0
        self.compiled: list[str] = []
        self.inductor: str | None = None
        """Where the default compiler was asked for."""
        self.due_to_stop = self.ended = False
        self.from_a_loss = True
        """Whether the last backward pass began at a scalar, and not at a later stage's gradient."""
        self.by_hand, self.saves = ByHand(self.registry), Saves()
        self.outside_models = TrainFlags()
        """Of modules without weights that have run outside any model since the last batch, as a dropout may."""
        self.since = Streams()
        """The random states when the last batch was fetched, or the last backward pass or update ended."""
        self.last_weights: list[tuple[list[Entry], Later[str | None]]] = []
        """Probes, as the last step left them: of its own weights, and of those that other optimizers train."""

    # Data and models

    def fetched(self, source: LoaderPass, iterator: Any, value: Any) -> Any:
        value, indices, replay = self.intervention.fetched(source, iterator, value, source.next_indices())
        batch = FetchedBatch(source, value, indices, replay, self.config.for_replay)
        self.backlog.add(lambda: source.waiting.append(batch))
        source.position += 1
        self.operations.digesting = True
        self.between_batches()
        return value

    def between_batches(self) -> None:
        self.intervention.between_batches()
        self.since, self.outside_models = Streams(), TrainFlags()
        self.session.pulse(self.updates)

    def meet(self, module: torch.nn.Module, hollow: bool = False) -> Model:
        """Take in a module that is called from outside any other, after the module that it is part of, if any."""
        known = len(self.registry.entries)
        # A LightningModule is never called itself: its training_step calls the parts, and it gives them their names.
        for owner in context.callers():
            whole = not is_wrapper(owner)
            if whole and not self.registry.known(owner) and any(inner is module for inner in owner.modules()):
                self.registry.adopt(owner)
        model = self.registry.adopt(module, hollow)
        if splits_layers(module):
            self.session.setup["tensor parallel"] = True
        if model.weighted:
            if self.config.measures:  # A plain trace has always held them as tensors of their own.
                self.registry.find_masters(model, [p for each in self.optimizers.live() for p in each.parameters()])
            for watched in self.optimizers.live():
                for parameter in watched.parameters():
                    self.registry.parameters(parameter)
        elif not self.like_format_1:
            model.weighted = has_packed_weights(module)
        self.note_initial(self.registry.entries[known:])
        return model

    def note_initial(self, entries: list[Entry]) -> None:
        if entries:
            if self.widening:
                for entry in entries:  # One that was loaded may not have been touched yet.
                    self.widening.tensor(entry.tensor)
                if not self.updates:  # An import may try out any dtype, and those of the weights show in a real run.
                    self.widening.take_halves()
            PLACEMENT.note([entry.tensor for entry in entries if entry.kind == "parameter"])
            self._choose_scheme()
            self.registry.draws.note(entries)
            self.intervention.starting_values(entries)
            self.registry.note_initial(entries)
            self.copies.note_starts(entries)

    def _choose_scheme(self) -> None:
        """By where the model is, until the trace is begun."""
        own = "folded" if PLACEMENT.accelerated else "xxh3"
        asked = self.config.scheme or os.environ.get("PARITY_DIGESTS")
        name = asked if asked in ("xxh3", "folded") else own
        if name != SCHEME.name and not self.session.writer:
            SCHEME.name = name
            # An intervention acts at once on what is known of each call.
            self.backlog.on = SCHEME.folds and not (self.config.for_replay or self.config.values)
            self.registry.note_initial([entry for entry in self.registry.entries if entry.initial])

    # Updates

    def reads(self, stepper: Stepper) -> bool:
        """Whether weights and gradients are read if it makes the next update.

        Each optimizer has its own turn. Or of two that alternate, an even number would only ever show one.
        """
        every, update = self.config.every, self.updates + 1
        if not every or not stepper.last_read or update == self.max_steps:
            return True
        return update // every > stepper.last_read // every

    def may_step_by_hand(self) -> bool:
        return not self.like_format_1 and not self.optimizers.live()

    def settle(self) -> None:
        """Write the update that the script has made by hand since its last backward pass, if it has."""
        if self.window.micros and self.may_step_by_hand() and self.by_hand.has_stepped():
            self.close(self.by_hand, self.by_hand.close())

    def close(self, stepper: Stepper, gradients: dict[Entry, Summary]) -> None:
        """For an update whose step is known only once it is over."""
        self.window.step = {
            "gradients": now(describe_stage(gradients) | {"probe": None, "changed": False}),
            "optimizer": stepper.describe(optimizers=1),
            "unusual": now(True),
        }
        self.write_update(stepper, skipped=now(False))

    def write_update(self, stepper: Stepper, skipped: Later[Any]) -> None:
        window, entries, registry = self.window, stepper.entries(), self.registry
        if self.operations.due:
            OPERATIONS_GUARD.run(self.operations.note_entries, "stepped", entries)
        unread = "unread" in window.step
        stepper.last_read = stepper.last_read if unread else self.updates + 1
        weights = None if unread else registry.read_later(entries)
        self.copies.stepped.update(() if unread else entries)
        buffers = registry.read_later(registry.buffers) if registry.buffers and not unread else None
        self.backlog.catch_up()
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
            "tensors": registry.describe_fresh(),
            "seeds": window.seeds,
            "edited": window.edited(),
            "micro": window.micros,
            "later": window.later(),
            **{name: each() for name, each in window.step.items()},
            "skipped": bool(skipped()),
            **self._halves(),
            "weights": describe_stage(weights(), changed_only=True) if weights else UNREAD,
            "buffers": buffers and describe_stage(buffers(), changed_only=True),
        }
        record.update(self.intervention.stepped(entries + registry.buffers))
        self._write_between()
        self.session.open().write("update", {k: v for k, v in record.items() if v or k == "micro"})
        self.updates, self.window = self.updates + 1, Window()
        self.operations.begin(self.updates + 1)
        if not self.config.every or any(map(self.reads, (stepper, *self.optimizers.live()))):
            own = set(entries)
            others = [entry for entry in self.copies.stepped if entry not in own and entry.holder]
            self.last_weights = [(each, probe([entry.tensor for entry in each])) for each in (entries, others) if each]
        else:
            self.last_weights = []
        self.between_batches()
        last = self.updates == self.max_steps
        if last and self.config.finish and not record.get("unusual"):
            self.end_training()
        else:
            self.due_to_stop = last or self.intervention.stops()

    def note_what_is_held(self) -> None:
        """Before a step, and at exit."""
        for kind in ("weights", "gradients"):
            self.operations.note_entries(kind, self.registry.entries)
        self.operations.note_held("state", (slot for each in self.optimizers.live() for slot in each.slots()))

    def begin_afresh(self) -> None:
        """Forget the updates so far: the weights as they are now become the starting ones."""
        self.session.begin_afresh()
        self.updates, self.events, self.registry.fresh = 0, Events(), list(self.registry.entries)
        for watched in self.optimizers.live():
            watched.begin_afresh()
        self.note_initial(self.registry.entries)
        self.last_weights = []
        self.between_batches()

    def _halves(self) -> dict[str, list[str]]:
        """In a portable baseline's widened run, nothing else is left of a cast inside the model."""
        halves = self.widening.take_halves() if self.widening and self.config.widen == "float64" else []
        return {"halves": halves} if halves else {}

    def _compiler_draws(self) -> bool:
        # Inductor draws its own dropout masks, unless it is told to fall back on eager's.
        config = sys.modules.get("torch._inductor.config")
        return self.inductor is not None and not getattr(config, "fallback_random", False)

    def end_training(self) -> None:
        self.backlog.catch_up()
        self.finish.end_training()
        self.due_to_stop = self.finish.gave_up

    # What a run leaves behind

    def state_asked(self, module: torch.nn.Module) -> None:
        """A model that is never called, such as a running average, shows itself only when its state is asked for."""
        if self.updates and not self.registry.known(module) and any(map(self.registry.is_new, module.parameters())):
            self.meet(module)

    def saved(self, value: Any, path: str | None) -> None:
        self.settle()
        found = describe_saved(value)
        if found["tensors"] or found["unread"]:
            self.saves.add(path, {"where": context.where(), "passes": len(self.window.micros), **found})
            OPERATIONS_GUARD.run(self.operations.note_held, "saved", leaves(value))
            self.copies.due = True
            self.optimizers.state_is_due()

    def _write_between(self) -> None:
        writer = self.session.open()
        if evaluation := self.passes.take_evaluation():
            writer.write("evaluation", {"update": self.updates, **evaluation})
        for save in self.saves.take():
            writer.write("saved", {"update": self.updates, **save})

    def _copies_at_exit(self) -> Record:
        state = (tensor for each in self.optimizers.live() for _, tensor in each.slots())
        return self.copies.at_exit([*(entry.tensor for entry in self.registry.entries), *state])

    def miss_compiled_step(self) -> None:
        self.blind.add(f"the compiled function {self.compiled[-1]} (diff --equivalent can compare it)")

    def end(self, ending: str) -> None:
        """`ending` is "finished", "stopped", or the name of the exception that ended the script."""
        self.backlog.catch_up()
        if self.ended or not (self.session.writer or self.passes.pending or self.blind or self.compiled):
            return
        self.ended = True
        writer = self.session.open(trains=False)
        if ending != "stopped" or self.config.inference:
            self.passes.flush()
        self._write_between()
        if self.compiled and not self.updates:
            self.miss_compiled_step()
        self.loads.confirm(self.registry)
        self.intervention.ended(ending == "finished")
        if self.operations.due:
            OPERATIONS_GUARD.run(self.note_what_is_held)
        record = {
            "updates": self.updates,
            "detail": {
                "missed_loads": self.loads.missed,
                "evaluated": self.passes.loaders.describe(),
                "first_draws": first_draws(self.config, self.passes.loaders.training),
                **self._copies_at_exit(),
            },
            "ending": ending,
            "cut": self.finish.begun,
            "backward_passes_left": len(self.window.micros),
            "unused": self.window.unused(),
            "aside": {"update": self.updates, **self.passes.aside.describe()} if self.passes.aside.calls else None,
            "tensors": self.registry.describe_fresh(),
            "weights": self.registry.final(),
            "states": self.optimizers.final_states(),
            "versions": context.versions(),
            "blind": sorted(self.blind),
            **self._halves(),
        }
        writer.write("end", record)
        self.session.pulse(self.updates, ending)
