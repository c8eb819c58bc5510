"""Measures each update for --equivalent, before the tape takes or replaces anything."""

from __future__ import annotations

import base64
import contextlib
import math
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd

from ...trace.format import BUCKETS, FEATURES, REAL_UPDATES, Record
from ...trace.writer import RankWriter
from .. import context, devices
from ..digest.fields import leaves
from ..digest.shards import Piece
from ..digest.sketches import count_sketch, fixed_weights, projected
from ..digest.tensors import Unreadable, memory_of, plain
from ..intervention import Intervention
from ..observe.calls import Call
from ..observe.entries import Entry
from ..observe.loaders import LoaderPass
from ..recorder import Recorder
from .dropout import DROPPED
from .evaluated import EvaluatedVectors
from .playback import Resharding
from .tape import Held, gradients_of, values_of
from .taping import Taping

_HALVES = (torch.float16, torch.bfloat16)
_SAMPLED_VECTORS, _GOLDEN = 256, (5**0.5 - 1) / 2
_FETCHED_AHEAD = 2
"""Updates' worth of batches that a framework may already hold."""


def _sketches(held: Held) -> list[list[Any]]:
    found: list[list[Any]] = []
    for entry, (tensor, piece) in held.items():
        with contextlib.suppress(Unreadable):
            if tensor.is_floating_point() or tensor.is_complex():
                own = plain(tensor)
                count = (math.prod(piece.whole) if piece else own.numel()) * (1 + own.is_complex())
                sketch = count_sketch(own, piece)[: 1 + min(count, BUCKETS)]
                found.append([entry.number, piece.name if piece else "", sketch])
    # Only now, so that a GPU is waited for once all are under way.
    for each in found:
        sketch = each.pop().cpu()
        each.append(base64.b64encode(memory_of(sketch)).decode())
    return found


def _of_working_copies(entries: list[Entry], gradients: bool = False) -> Held:
    copies = ((entry, entry.working_copy) for entry in entries if entry.master is not None)
    found = ((entry, copy.grad if gradients else copy) for entry, copy in copies if copy is not None)
    return {entry: (tensor, entry.piece()) for entry, tensor in found if tensor is not None}


def _were_halved(gradients: Held) -> bool:
    """Whether they have come through half precision, as when ranks exchange them compressed."""
    largest = max((plain(tensor) for tensor, _ in gradients.values()), key=torch.numel, default=torch.empty(0))
    sample = largest.view(-1)[:: max(1, largest.numel() // 4096)]
    varied = sample.dtype == torch.float32 and len(sample.unique()) > 32
    return varied and any(torch.equal(sample.to(dtype).float(), sample) for dtype in _HALVES)


def _uses_tf32(modules: list[torch.nn.Module], device: str) -> bool:
    if device != "cuda":
        return devices.matmul_precision() == "medium"
    layers = {"matmul": torch.nn.Module, "conv": _ConvNd, "rnn": torch.nn.RNNBase}
    return any(isinstance(inner, layers[kind]) for kind in devices.tf32() for inner in modules)


def _vectors(last: list[torch.Tensor], outputs: list[torch.Tensor]) -> list[tuple[str, torch.Tensor, torch.Tensor]]:
    """The last layer's output and the model's largest, each with its name and the projections of its vectors."""
    largest = sorted((tensor for tensor in outputs if tensor.is_floating_point()), key=torch.numel)[-1:]
    found: list[tuple[str, torch.Tensor, torch.Tensor]] = []
    for kind, tensor in (*(("last", each) for each in last), *(("output", each) for each in largest)):
        with contextlib.suppress(Unreadable):
            if tensor.dim() and tensor.numel() and tensor.is_floating_point():
                values = found[0][2] if found and found[0][1] is tensor else projected(plain(tensor))
                found.append((f"{kind} {plain(tensor).numel() // len(values)}", tensor, values))
    return found


class _MeasuredOutput:
    """One of a model's outputs, summed over its vectors: all, and those that reach the loss, which padding does not."""

    def __init__(self, name: str, tensor: torch.Tensor, values: torch.Tensor, sampled: bool) -> None:
        self.name, count = name, len(values)
        # By the golden ratio, since an even stride could keep to the positions that a narrow type holds exactly.
        rows = [
            int(n * _GOLDEN % 1 * count) if count > _SAMPLED_VECTORS else n for n in range(min(count, _SAMPLED_VECTORS))
        ]
        self._sample = values[rows, :4].tolist() if sampled else []
        # Bent, so that the sum feels more than the mean vector.
        self._features = (values + fixed_weights(FEATURES, 7, values.device)).asinh()
        self._used: torch.Tensor | None = None
        self._gradient = torch.empty(0)
        tensor.register_hook(self._reached)

    def _reached(self, gradient: torch.Tensor) -> None:
        # This runs outside the guard, where widening would reach our own cached weights.
        with contextlib.suppress(Exception), torch._C.DisableTorchFunction():
            values = projected(plain(gradient))
            self._gradient, self._used = values.sum(0), (values != 0).any(1)

    def describe(self) -> Record:
        def summed(rows: torch.Tensor) -> list[Any]:
            return [len(rows), float(rows.square().sum()), rows.sum(0).tolist()]

        record: Record = {"name": self.name, "all": summed(self._features), "sample": self._sample}
        if self._used is not None and len(self._used) == len(self._features):
            record.update(used=summed(self._features[self._used]), gradient=self._gradient.tolist())
        return record


class Measuring(Intervention):
    """By itself for a run that is left alone, or mixed in before an intervention that writes or follows the tape."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._writer: RankWriter | None = None
        self._record: Record = {"passes": []}
        self._starts: dict[int, list[Any]] = {}
        self._outputs: list[tuple[Call, list[_MeasuredOutput]]] = []
        self._choices: list[int] = []
        self._batch_norm = self._low_precision = False
        self._evaluated, self._told = EvaluatedVectors(recorder), 0
        self.uncompiled: str | None = None
        """A compiled function that had to run as it is written."""

    def starting_values(self, entries: list[Entry]) -> None:
        slices = self.recorder.config.slices.get(str(context.rank()), {})
        for entry in entries:
            if cut := slices.get(str(entry.number)):
                entry.slice = Piece.along(entry.tensor.shape, *cut)
        if not isinstance(self, Resharding):
            self._starts.update({each[0]: each for each in _sketches(values_of(entries))})
        super().starting_values(entries)

    def calling(self, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        DROPPED.calling(module)
        self._evaluated.calling(args, kwargs)
        return super().calling(module, args, kwargs)

    def called(self, call: Call, outputs: list[torch.Tensor], last: Any) -> None:
        first = [tensor for _, tensor in leaves(last)][:1]
        if call.evaluates and self.recorder.widening:
            self._evaluated.called(call, _vectors(first, outputs))
        if call.grad and (module := call.model.module()) is not None:
            modules = list(module.modules())
            norms = (m for m in modules if isinstance(m, _BatchNorm) and not isinstance(m, torch.nn.SyncBatchNorm))
            self._batch_norm = self._batch_norm or any(norm.training for norm in norms)
            halves = any(t.dtype in _HALVES for t in (*first, *outputs, *(e.tensor for e in call.model.entries)))
            self._low_precision = (
                self._low_precision or halves or bool(call.autocast) or _uses_tf32(modules, call.device)
            )
            vectors = _vectors(*([t for t in each if t.requires_grad] for each in (first, outputs)))
            found = [_MeasuredOutput(*each, sampled=self.recorder.updates < REAL_UPDATES) for each in vectors]
            self._outputs.append((call, found))
        super().called(call, outputs, last)

    def scoring(self, output: torch.Tensor, target: torch.Tensor, outside: bool) -> Any:
        if output.dim() == 2 and not target.is_floating_point():
            self._choices.append(output.shape[1])
        return super().scoring(output, target, outside)

    def _raw(self, entries: list[Entry], at_clip: bool) -> None:
        if at_clip and any(entry.master is not None for entry in entries):
            return  # It is not known whether the masters or the model's own are clipped.
        gradients = gradients_of(entries) | _of_working_copies(entries, gradients=True)
        self._record.update(raw=_sketches(gradients), at_clip=at_clip)
        self._low_precision = self._low_precision or _were_halved(gradients)

    def backward_done(self, calls: list[Call], entries: list[Entry]) -> Record:
        outputs = [output.describe() for call, found in self._outputs if call in calls for output in found]
        self._outputs = [each for each in self._outputs if each[0] in self.recorder.passes.pending]
        passes = self._record["passes"]
        passes.append(
            {"outputs": outputs, "choices": self._choices[:8], "calls": len(calls), "dropout": DROPPED.take()}
        )
        self._choices, passes[-1]["from_a_loss"] = [], self.recorder.from_a_loss
        if not isinstance(self, Resharding) or self.ends_window(len(passes)):
            self._raw(entries, at_clip=False)
        return super().backward_done(calls, entries)

    def clipping(self) -> None:
        self._raw(self.recorder.optimizers.entries(), at_clip=True)

    def stepping(self, entries: list[Entry]) -> None:
        now = {entry.number for entry in entries}
        stages = {"applied": gradients_of(entries), "before": values_of(entries), "used": _of_working_copies(entries)}
        for stage, held in stages.items():
            earlier = [sketch for sketch in self._record.get(stage, ()) if sketch[0] not in now]
            self._record[stage] = earlier + _sketches(held)
        super().stepping(entries)

    def stepped(self, entries: list[Entry]) -> Record:
        self._writer = self._writer or RankWriter(str(self.recorder.config.measures), context.rank(), trains=True)
        facts = {"starts": list(self._starts.values()), "batch_norm": self._batch_norm, "coarse": self._low_precision}
        facts.update(uncompiled=self.uncompiled, copies=isinstance(self, Taping) and self.has_copies)
        if widening := self.recorder.widening:
            facts.update(coarsest=widening.coarsest, rounded=dict(list(widening.rounded.items())[self._told :]))
            self._told = len(widening.rounded)
        self._evaluated.write()
        self._writer.write("measures", {**self._record, "after": _sketches(values_of(entries)), **facts})
        self._record, self._starts, self._batch_norm = {"passes": []}, {}, False
        return super().stepped(entries)

    def ended(self, finished: bool) -> None:
        self._evaluated.write()
        super().ended(finished)


class MeasuredTaping(Measuring, Taping):
    pass


class MeasuredResharding(Measuring, Resharding):
    pass


class BeforeResumePoint(Intervention):
    """Lets a run train untouched up to its checkpoint, and only then begins to record it with a tape."""

    def __init__(self, recorder: Recorder, then: Intervention, updates: int) -> None:
        super().__init__(recorder)
        self._then, self._updates = then, updates
        self._limit, recorder.max_steps = recorder.max_steps, None
        DROPPED.off = False

    def fetched(
        self, source: LoaderPass, iterator: Any, value: Any, indices: list[int] | None
    ) -> tuple[Any, Any, Record]:
        soon = self.recorder.updates >= self._updates - _FETCHED_AHEAD
        return self._then.fetched(source, iterator, value, indices) if soon else (value, indices, {})

    def stops(self) -> bool:
        recorder = self.recorder
        if recorder.updates == self._updates:
            recorder.intervention, recorder.max_steps, DROPPED.off = self._then, self._limit, True
            DROPPED.take()
            recorder.begin_afresh()
        return False
