"""Gives this run another's state from the tape. Each stage is recorded as this run made it, and only then replaced."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator
from typing import Any, Callable

import torch

from ...trace.format import Record, hexed, unspan
from ...trace.plan import RankPlan, checks_folder, plans_from_json
from ...trace.writer import RankWriter
from .. import context
from ..digest.shards import local
from ..digest.sketches import fixed_weights
from ..digest.tensors import of_text
from ..intervention import Intervention
from ..observe.calls import Call
from ..observe.entries import Entry
from ..observe.loaders import LoaderPass
from ..observe.randomness import restore_streams
from ..observe.registry import TensorRegistry
from ..recorder import Recorder
from .batches import BatchGiver
from .copies import Snapshots, exact_copies
from .distributions import could_be_redrawn, describe_values, independent, is_constant, same_distribution
from .inline import InlineSwapper
from .likeness import Likeness
from .preparation import Preparation
from .tape import NARROW, Stored, Tape

_PERIOD = 65_521
_LARGEST_WEIGHT = 1.45
_OF_A_DRAW = 2.0**-19


def _give_settings(optimizer: Any, given: list[Any], registry: TensorRegistry) -> Callable[[], None]:
    """Another run's rates or settings, for one step. Returns what puts the optimizer's own back.

    A group is split where the other run treats its tensors differently.
    """
    values_of = {number: place for place, (numbers, _) in enumerate(given) for number in unspan(numbers)}
    own, groups = optimizer.param_groups, []
    replaced: list[tuple[Record, Record]] = []
    for group in own:
        parts: dict[int | None, list[Any]] = {}
        for tensor in group["params"]:
            parts.setdefault(values_of.get(registry.parameters(tensor)[0].number), []).append(tensor)
        for place, tensors in parts.items():
            values = {} if place is None else given[place][1]
            groups.append(group if len(parts) == 1 else {**group, "params": tensors})
            replaced.append((groups[-1], {name: group[name] for name in values if name in group}))
            groups[-1].update({name: value for name, value in values.items() if name in group})
    optimizer.param_groups = groups

    def restore() -> None:
        optimizer.param_groups = own
        for group, values in replaced:
            group.update(values)

    return restore


def _own(entry: Entry) -> torch.Tensor:
    return local(entry.tensor).data


def _name(entry: Entry) -> str:
    return entry.names[0] if entry.names else f"parameter {entry.number}"


def _only_rounded(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Widened weights may have been rounded on disk, or drawn in float32 by other kernels."""
    narrowed = (torch.equal(x.to(dtype).double(), y) for dtype in NARROW for x, y in ((a, b), (b, a)))
    return bool((a - b).abs().max() <= _OF_A_DRAW * a.abs().max()) or any(narrowed)


def _is_seed_dependent(entry: Entry, theirs: torch.Tensor) -> bool:
    mine = _own(entry).to("cpu", None if entry.working_copy is None else entry.working_copy.dtype)
    if torch.equal(theirs.to(mine.dtype), mine) or torch.equal(theirs, mine.to(theirs.dtype)):
        return True
    if mine.dtype is torch.float64 and _only_rounded(mine, theirs.double()):
        return True
    if mine.numel() == 1 < math.prod(entry.shape):  # One value of a shard would pass for a constant.
        return True
    drawn = independent(theirs, mine) if entry.kind == "parameter" else could_be_redrawn(theirs, mine)
    return drawn and same_distribution(theirs, mine)


class Playback(Intervention):
    """What both replay and equivalence give: weights, random state, inline batches and the gradients for the step."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        assert recorder.config.tape and recorder.config.tape.plan
        self.tape = Tape(recorder.config.tape.folder)
        with open(recorder.config.tape.plan) as file:
            self.plans = plans_from_json(file.read())
        self.unlike: dict[Entry, list[Any]] = {}
        self.perturbation = recorder.config.tape.perturbation
        self._likeness, self._snapshots = Likeness(), Snapshots(recorder)
        self.swapper, self._swapping = InlineSwapper(self.tape, self._likeness), ""
        self._checks_folder = checks_folder(recorder.config.tape.plan)
        self._checks: RankWriter | None = None
        self._reported: set[tuple[str, bool]] = set()
        self.calls_this_turn = 0
        self.evaluation: Record | None = None
        """The random states for the batch that is about to be used, if the other run evaluated it."""
        self.after_step: Record | None = None
        self._restore: Callable[[], None] | None = None
        self._loaded: tuple[Any, list[Record]] = (None, [])

    @property
    def plan(self) -> RankPlan:
        """Which of the tape's tensors and batches stand for which of this rank's."""
        return self.plans[context.rank()]

    @property
    def updates(self) -> list[Record]:
        """The current update, on each taped rank that this one draws on."""
        key = (context.rank(), self.recorder.updates + 1)
        if self._loaded[0] != key:
            found = [self.tape.get(f"update{key[1]}", rank) for rank in self.plan.sources]
            self._loaded = key, [update or {"micro": []} for update in found]
        return self._loaded[1]

    @property
    def micro(self) -> Record:
        return next(iter(self.updates[0]["micro"][len(self.recorder.window.micros) :]), {})

    @functools.cached_property
    def giver(self) -> BatchGiver:
        return BatchGiver(self.plan, self._likeness, checks=not self.perturbation)

    def report(self, what: str, row: list[str] | None = None, update: int | None = None) -> None:
        """Tell the comparison, once for each kind, what was found of this run's own values: see trace/checks.py."""
        if (what, bool(row)) not in self._reported:
            self._reported.add((what, bool(row)))
            if self._checks is None:
                os.makedirs(self._checks_folder, 0o700, exist_ok=True)
                self._checks = RankWriter(self._checks_folder, context.rank(), trains=True)
            self._checks.write("check", {"what": what, "row": row, "update": update or self.recorder.updates + 1})

    def noted(self, noticed: Record) -> Record:
        if (proven := noticed.pop("proven", None)) is not None and noticed.get("augmented"):
            self.report("same draws" if proven else "other draws")
        return noticed

    def _compare_snapshots(self, name: str | None, update: int) -> None:
        if self.perturbation or not (taped := self.tape.get(name, self.plan.sources[0])):
            return
        taped |= {kind: self._by_place(self.plan.sources[0], taped[kind]) for kind in ("copies", "buffers")}
        if taped["sharded"]:
            self.report("copies")
        for entry, cells in self._snapshots.other_copies(taped, self.plan.tensors):
            # Many scripts keep their average on the first rank alone.
            if cells or not context.rank():
                self.report("copies", [_name(entry), *cells] if entry and cells else None, update)
        for entry, cells in self._snapshots.other_buffers(taped, self.plan.tensors):
            self.report("buffers", [_name(entry), *cells], update)

    def ended(self, finished: bool) -> None:
        if finished:
            self._compare_snapshots(self._snapshots.at_exit(), self.recorder.updates)
        if mismatch := self._likeness.mismatch():
            self.report("examples", mismatch.row, mismatch.update)

    def change(self, entry: Entry, number: int, stage: str) -> Callable[[torch.Tensor], torch.Tensor] | None:
        """What is done to a taped tensor before it is given."""
        return None

    def _theirs(self, entries: list[Entry], stored: Stored, stage: str) -> Iterator[tuple[Entry, torch.Tensor]]:
        for entry in entries:
            number = self.plan.tensors.get(entry.number)
            if number is not None and not torch.nn.parameter.is_lazy(entry.tensor):
                gradient = entry.grad if stage in ("raw", "applied") else None
                tensor = stored.get(number, entry.piece(gradient is not None), self.change(entry, number, stage))
                if tensor is not None and tensor.shape == local(entry.tensor if gradient is None else gradient).shape:
                    yield entry, tensor

    def _of_this_update(self, entries: list[Entry], stage: str) -> Iterator[tuple[Entry, torch.Tensor]]:
        sources = zip(self.plan.sources, self.updates)
        files = {name: self.plan.places.get(rank) for rank, update in sources for name in update.get(stage, ())}
        return self._theirs(entries, Stored(self.tape, files), stage)

    def _by_place(self, rank: int, taped: dict[int, Any]) -> dict[int | None, Any]:
        places = self.plan.places.get(rank, {})
        return {places.get(number, number): value for number, value in taped.items()}

    def starting_values(self, entries: list[Entry]) -> None:
        taped = [self._by_place(rank, self.tape.get("initial", rank) or {}) for rank in self.plan.sources]
        files: dict[tuple[str | None, ...], list[Entry]] = {}
        for entry in entries:
            number = self.plan.tensors.get(entry.number)
            if entry.number not in self.plan.keeps:
                files.setdefault(tuple(names.get(number) for names in taped), []).append(entry)
        for names, group in files.items():
            stored, redrawn = Stored(self.tape, dict(zip(names, map(self.plan.places.get, self.plan.sources)))), []
            for entry, theirs in self._theirs(group, stored, "initial"):
                if not self.change(entry, 0, "initial") and not _is_seed_dependent(entry, theirs):
                    self.unlike[entry] = [entry.number, describe_values(theirs), describe_values(entry.tensor)]
                if not torch.equal(theirs.to(_own(entry)), _own(entry)):
                    redrawn.append(entry)
            copies = exact_copies([entry for entry in redrawn if not is_constant(entry.tensor)])
            for entry, theirs in self._theirs(redrawn, stored, "initial"):
                entry.overwrite(theirs)
                for tensor in copies.get(entry, ()):
                    tensor.data.copy_(theirs)
            for entry in group:
                if entry.number in self.plan.tensors and (working := entry.working_copy) is not None:
                    number = self.plan.tensors[entry.number]
                    if (whole := stored.get(number, None, self.change(entry, number, "initial"))) is not None:
                        working.data.copy_(whole)

    def between_batches(self) -> None:
        self.calls_this_turn = 0
        waiting = [
            batch for source in list(self.recorder.loaders.recent)[-1:] if source.advanced for batch in source.waiting
        ]
        key = self.plan.batches.get(waiting[0].key) if waiting else None
        self.evaluation = self.tape.get(f"random{key}") if key else None
        # For noise that is drawn before the forward pass, and for an evaluation that uses no loader.
        states, self.after_step = self.after_step or (self.evaluation or self.micro).get("since"), None
        if states and self.plan.random_state:
            restore_streams(states)

    def _swapper(self) -> InlineSwapper:
        name = f"{self.recorder.updates + 1}-{len(self.recorder.window.micros) + 1}"
        if name != self._swapping:
            self._swapping = name
            self.swapper.begin(self.plan.inline.get(name, []))
        return self.swapper

    def calling(self, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        grad = torch.is_grad_enabled()
        if self.evaluation:
            restore_streams(self.evaluation["before"])
            self.evaluation = None
        elif grad and not self.calls_this_turn and "before" in self.micro and self.plan.random_state:
            restore_streams(self.micro["before"])
        return self._swapper().arguments(args, kwargs) if grad else None

    def called(self, call: Call, outputs: list[torch.Tensor], last: Any) -> None:
        self.calls_this_turn += call.grad
        self._swapper().called(outputs)

    def scoring(self, output: torch.Tensor, target: torch.Tensor, outside: bool) -> Any:
        return self._swapper().target(output, target) if outside else None

    def set_gradients(self, entries: list[Entry], stage: str) -> None:
        for entry, theirs in self._of_this_update(entries, stage):
            if entry.grad is None and type(entry.tensor) is torch.nn.Parameter:
                entry.tensor.grad = theirs.to(entry.tensor)
            elif entry.grad is not None and not entry.grad.is_sparse:
                local(entry.grad).data.copy_(theirs)

    def backward_done(self, calls: list[Call], entries: list[Entry]) -> Record:
        return self._swapper().finish(self.recorder.updates + 1, checks=not self.perturbation)

    def ends_window(self, micros: int) -> bool:
        return bool([micros] == self.plan.window_lengths[self.recorder.updates :][:1])

    def stepping(self, entries: list[Entry]) -> None:
        self._compare_snapshots(self._snapshots.stepping(entries), self.recorder.updates + 1)
        # LBFGS comes here after each call of its closure, and the tape has only the last one's gradients.
        if self.ends_window(len(self.recorder.window.micros)):
            self.set_gradients(entries, "applied")

    def settings(self, optimizer: Any) -> None:
        if given := self.plan.given.get(self.recorder.updates + 1):
            self._restore = _give_settings(optimizer, given, self.recorder.registry)

    def stepped(self, entries: list[Entry]) -> Record:
        restore, self._restore = self._restore, None
        if restore:
            restore()
        for entry, theirs in self._of_this_update(self.recorder.registry.entries, "weights"):
            entry.overwrite(theirs)
        self.after_step = self.updates[0].get("after")
        unlike, self.unlike = list(self.unlike.values()), {}
        return {"unlike": unlike}


class Replaying(Playback):
    """On the same layout: also the other run's very batches, its outputs, and its gradients before clipping."""

    def fetched(
        self, source: LoaderPass, iterator: Any, value: Any, indices: list[int] | None
    ) -> tuple[Any, Any, Record]:
        key = self.plan.batches.get(source.key)
        taped = self.tape.get(f"batch{key}") if key else None
        if taped is None:
            return value, indices, {"off_tape": True} if key else {}
        preparation = Preparation.of(source, iterator, value, indices)
        value, noticed = self.giver.substitute(preparation, value, taped, self.recorder.updates + 1)
        return value, taped["indices"] if "replayed" in noticed else indices, self.noted(noticed)

    def called(self, call: Call, outputs: list[torch.Tensor], last: Any) -> None:
        taped = self.micro.get("calls", {}).get(self.calls_this_turn) if call.grad else None
        super().called(call, outputs, last)
        if not taped or [t.shape for t in taped["outputs"]] != [local(t).shape for t in outputs]:
            return
        # An evaluation that forgot no_grad looks much like a training pass, and must keep its own outputs.
        same_mode = call.training == taped["training"] or self.recorder.updates + 1 in self.plan.other_mode
        if same_mode and set(taped["inputs"]) == {hexed(field.digest) for field in call.inputs}:
            for mine, theirs in zip(outputs, taped["outputs"]):
                if mine.grad_fn is not None and mine.is_contiguous():
                    # Through .data, or autograd would refuse a tensor that has changed since it was saved for backward.
                    local(mine).data.copy_(theirs)
            call.kept = True

    def backward_done(self, calls: list[Call], entries: list[Entry]) -> Record:
        last = self.ends_window(len(self.recorder.window.micros) + 1) and self.plan.raw_gradients
        if last:
            self.set_gradients(entries, "raw")
        restored = bool(calls) and all(call.kept for call in calls if call.grad)
        return super().backward_done(calls, entries) | {"outputs_restored": restored, "raw_restored": last}


def _perturbed(size: float, salt: int, whole: torch.Tensor) -> torch.Tensor:
    """Each value times 1 ± up to `size`, by its place in the whole tensor, so that it is the same on any layout."""
    factors = 1 + fixed_weights(_PERIOD, 5, whole.device).roll(salt % _PERIOD) * (size / _LARGEST_WEIGHT)
    flat, rest = whole.view(-1), whole.numel() % _PERIOD
    flat[: len(flat) - rest].view(-1, _PERIOD).mul_(factors)
    flat[len(flat) - rest :].mul_(factors[:rest])
    return whole


class Resharding(Playback):
    """On any layout: the other run's weights and examples, and the weights perturbed if so asked."""

    def change(self, entry: Entry, number: int, stage: str) -> Callable[[torch.Tensor], torch.Tensor] | None:
        """Gradients are perturbed too, or the rounding in the optimizer's own state would repeat."""
        if not (self.perturbation and entry.kind == "parameter" and entry.tensor.is_floating_point()):
            return None
        update = 0 if stage == "initial" else self.recorder.updates
        return functools.partial(
            _perturbed, self.perturbation.size, of_text((self.perturbation.seed, update, stage, number))
        )

    def fetched(
        self, source: LoaderPass, iterator: Any, value: Any, indices: list[int] | None
    ) -> tuple[Any, Any, Record]:
        if not (shares := self.plan.resharded.get(source.key)):
            return value, indices, {}
        taped = [(self.tape.get(f"batch{key}", rank), start, stop, size) for rank, key, start, stop, size in shares]
        if any(batch is None for batch, *_ in taped):
            return value, indices, {"off_tape": True}
        preparation = Preparation.of(source, iterator, value, indices)
        value, given, noticed = self.giver.reshard(preparation, value, taped, self.recorder.updates + 1)
        return value, given, self.noted(noticed)
