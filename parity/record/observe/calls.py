"""One call of a model from outside: what went in, in what mode, what came out, and the loss that was made of it."""

from __future__ import annotations

import functools
import itertools
import re
import weakref
from collections import Counter
from typing import Any

import torch
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd

from ...trace.format import MAX_LAYERS, Record, Summary, combine, hexed, pack_digests, rounded, total
from ..digest.fields import FieldDigest, argument_leaves, as_an_output, leaves, listed, python_values, strided
from ..digest.summaries import summarise_later
from ..digest.tensors import Later, now, widened
from ..digest.transfers import later
from ..torch_guard import TorchGuard
from .entries import Model
from .loaders import FetchedBatch
from .randomness import Streams

_LAYERS_GUARD = TorchGuard(lambda error: None)
"""For the hooks that autograd calls. Layers only locate a difference, so a failure here costs no verdict."""
_MAX_CHAIN, _MAX_ROWS = 8, 64
_NODES_TO_SEARCH = 12
_REDUCTIONS = {0: "none", 1: "mean", 2: "sum"}
CLOCK = itertools.count()
"""Orders backward passes, for bookkeeping that is done later."""


def _first_summary(value: Any) -> Later[list[Any]]:
    """The digest and sketch of the first tensor in `value`."""
    found = summarise_later([tensor for _, tensor in strided(leaves(value))][:1], change=widened)
    return lambda: next(([hexed(digest), rounded(sketch)] for digest, sketch in found()), [None, None])


@functools.cache
def _role(kind: type) -> str | None:
    return "dropout" if issubclass(kind, _DropoutNd) else "norm" if issubclass(kind, _NormBase) else None


class TrainFlags:
    """The train flags of the modules that ran."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.rates: set[float] = set()
        self.first_off: torch.nn.Module | None = None

    def note(self, module: Any) -> None:
        role, training = _role(module.__class__), getattr(module, "training", False)
        if training and not role:
            return
        if role == "dropout" and module.p:
            self.rates.add(module.p)
        elif role == "dropout":
            role = None
        if role:
            self.counts[f"{role} {'on' if training else 'off'}"] += 1
        if not training and (role or not self.counts["eval"]):
            self.counts["eval"] = 1
            if role and self.first_off is None:
                self.first_off = module


def _autocast(device: str) -> str | None:
    try:
        return str(torch.get_autocast_dtype(device))[6:] if torch.is_autocast_enabled(device) else None
    except TypeError:  # Before torch 2.4.
        if device == "cpu":
            return str(torch.get_autocast_cpu_dtype())[6:] if torch.is_autocast_cpu_enabled() else None
        return str(torch.get_autocast_gpu_dtype())[6:] if torch.is_autocast_enabled() else None
    except RuntimeError:  # A device that has no autocast.
        return None


class Call:
    def __init__(
        self,
        model: Model,
        module: torch.nn.Module,
        args: Any,
        kwargs: dict[str, Any],
        since: Streams,
        aside: bool = False,
    ) -> None:
        self.model, self.since, self.streams = model, since, Streams()
        self.grad, self.training = torch.is_grad_enabled(), getattr(module, "training", False)
        given = argument_leaves(args, kwargs)
        derived = {name for name, tensor in given if tensor.grad_fn is not None}
        data = [(name, tensor) for name, tensor in strided(given) if name not in derived]
        self.inputs = [FieldDigest(*item) for item in data]
        self._given = [as_an_output(field, tensor) for field, (_, tensor) in zip(self.inputs, data)]
        self.batches: list[FetchedBatch] = []
        self.turn = 0
        """Calls with the same turn have no newly used batch between them."""
        self.modes = TrainFlags()
        self.modes.note(module)
        self.drew = False
        """Whether it drew random numbers though its model is in eval mode."""
        self.device = next((e.tensor.device.type for e in model.entries if e.kind == "parameter"), "cpu")
        self.autocast = _autocast(self.device)
        self.evaluates = not (self.grad and self.training)
        """Whether it looks like an evaluation, and so is worth describing in full."""
        self.python_inputs = (
            [FieldDigest(*item) for item in python_values((args, kwargs), depth=1)] if self.evaluates else []
        )
        self.last_output: Any = None
        self.outputs: list[FieldDigest] = []
        self.python_outputs: list[FieldDigest] = []
        self.last: FieldDigest | None = None
        """The output of the last layer with weights, which is the same wherever a script draws its model's boundary."""
        self.parts: list[tuple[int, FieldDigest]] = []
        """The same for each model that this one calls, which a script may also call by itself, through a method."""
        self._summaries: Later[list[Summary]] = now([])
        self.names: dict[int, str] | None = None
        """Given if each layer is to be described."""
        self.layers: dict[str, list[Later[list[Any]]]] = {}
        self.kept: Any = None
        """For the use of the replay tape."""
        self.instead: Any = None
        """Other arguments, which the tape has given for it."""
        self.reached: list[int] = []
        """When backward passes have come through this call, by `CLOCK`."""
        self.aside = aside
        """Whether it is on another thread than the one that trains."""
        self.depth = 0
        self.with_parts = self.evaluates and not isinstance(module, torch.nn.Sequential)
        self._part_has_weights = False

    @functools.cached_property
    def given(self) -> list[int]:
        """The inputs' digests, to hold against other calls' outputs."""
        return [digest() for digest in self._given]

    @property
    def sketches(self) -> list[Any]:
        return [sketch for _, sketch in self._summaries()]

    def layer_rows(self, way: str) -> list[list[Any]]:
        return [row() for row in self.layers.get(way, [])]

    def enter(self, args: Any, kwargs: dict[str, Any]) -> Later[list[Any]] | None:
        """A module inside is about to be called. Returns its input's summary, if layers are described."""
        self.depth += 1
        return None if self.names is None else _first_summary((args, kwargs))

    def ran(self, module: torch.nn.Module, output: Any) -> None:
        """A module inside has returned."""
        self.modes.note(module)
        if module._parameters or id(module) in self.model.packed:
            if self.last_output is None:  # Accelerate turns autocast on inside the model's forward.
                self.autocast = self.autocast or _autocast(self.device)
            self.last_output, self._part_has_weights = output, True

    def leave(self, module: torch.nn.Module, given: Later[list[Any]] | None, output: Any) -> None:
        self.ran(module, output)
        if not self.depth and self.with_parts and self._part_has_weights:
            found = strided(list(leaves(self.last_output))[:1])
            self.parts += [(self.model.part_signature(module), FieldDigest(*item, output=True)) for item in found]
            self._part_has_weights = False
        self._note_layer(module, given, output)

    def _note_layer(self, module: torch.nn.Module, given: Later[list[Any]] | None, output: Any) -> None:
        """The digests of its input, output and gradient, for the update whose cause is being traced."""
        if self.names is None:
            return
        forward, backward = self.layers.setdefault("forward", []), self.layers.setdefault("backward", [])
        if len(forward) >= MAX_LAYERS:
            return
        kind = type(module).__name__
        name = self.names.get(id(module), kind)
        made = _first_summary(output)
        forward.append(lambda: [name, kind, given and given()[0], *made()])

        def reached(gradient: torch.Tensor) -> None:
            found = _first_summary(gradient)
            backward.append(lambda: [name, kind, None, *found()])

        for _, tensor in list(leaves(output))[:1]:
            if tensor.grad_fn is not None:
                tensor.register_hook(lambda gradient: _LAYERS_GUARD.run(reached, gradient))

    def finish(self, module: torch.nn.Module, output: Any) -> list[torch.Tensor]:
        """Returns the output's tensors."""
        self._note_layer(module, None, output)
        given = list(leaves(output))
        found = strided(given)
        self.outputs = [FieldDigest(name, tensor, self.evaluates, output=True) for name, tensor in found]
        self.python_outputs = (
            [FieldDigest(*item, measure=True) for item in python_values(output)] if self.evaluates else []
        )
        sketched = [t for _, t in found if t.dim()] or [t for _, t in found]
        self._summaries = summarise_later(sketched, digest=False, change=widened)
        last = next(leaves(output if self.last_output is None else self.last_output), None)
        self.last_output = None
        if last:
            same = next((name for name, tensor in given if tensor is last[1]), None)
            known = [field for field in self.outputs if field.name == same]
            unknown = (FieldDigest("last", tensor, self.evaluates, output=True) for _, tensor in strided([last]))
            self.last = known[0] if known else next(unknown, None)
        reached = self.reached

        def hook(gradient: torch.Tensor) -> None:
            reached.append(next(CLOCK))

        # Only the graph holds the hook, so it goes when the graph does.
        self._hook = weakref.ref(hook)
        for _, tensor in given:
            if tensor.grad_fn is not None:
                tensor.register_hook(hook)
        return [tensor for _, tensor in given]

    @property
    def is_spent(self) -> bool:
        """Whether its graph has been freed with no backward pass through it."""
        return not self.reached and self._hook() is None

    def has_other_batch_than(self, others: list[Call]) -> bool:
        """A field such as an all-ones mask is the same in many batches, so sharing one input shows nothing."""
        if not self.batches or any(self.turn == other.turn for other in others):
            return False
        theirs = {digest for other in others for digest in other.given}
        fed = any(field.digest in theirs for field in self.outputs)
        return not fed and not theirs.issuperset(self.given)

    def shares_data_with(self, others: list[Call]) -> bool:
        mine = {*self.given, *(field.digest for field in self.outputs)}
        return any((self.turn and self.turn == other.turn) or mine.intersection(other.given) for other in others)


def describe_modes(modes: list[TrainFlags], names: dict[int, str]) -> Record:
    kinds = sorted({kind for entry in modes for kind in entry.counts})
    counts: Record = {kind: sum(entry.counts[kind] for entry in modes) for kind in kinds}
    if "eval" in counts:
        off = next((entry.first_off for entry in modes if entry.first_off is not None), None)
        counts["eval"] = names.get(id(off), True)
    if rates := sorted({rate for entry in modes for rate in entry.rates}):
        counts["rates"] = rates
    return counts


def describe_forward(calls: list[Call], outside_models: TrainFlags, names: dict[int, str], until: Streams) -> Record:
    """The stages before a backward pass. `outside_models` is as the recorder keeps it."""
    batches = [batch.describe() for call in calls for batch in call.batches]
    made = {field.digest for call in calls for field in call.outputs}
    data = list({f.digest: f for call in calls for f, key in zip(call.inputs, call.given) if key not in made}.values())
    inputs, lasts = listed(data), [call.last for call in calls if call.last]
    streams = calls[0].streams
    record: Record = {
        "batches": batches,
        "inputs": "batch" if batches and inputs == batches[0]["fields"] else inputs,
        "calls": hexed(combine(*(call.model.signature for call in calls))),
        "modes": describe_modes([*(call.modes for call in calls), outside_models], names),
        "autocast": next((call.autocast for call in calls if call.autocast), None),
        "rng": streams.digests(streams.moved_until(until)),
        "outputs": listed([field for call in calls for field in call.outputs]),
        "last": [lasts[-1].layout, hexed(lasts[-1].digest)] if lasts else None,
        "sketch": total(sketch for call in calls for sketch in call.sketches),
    }
    if len(lasts) > 1:
        record["lasts"] = hexed(combine(*(last.digest for last in lasts)))
        steps = (fields for call in calls[:_MAX_CHAIN] for fields in (call.inputs, [call.last] if call.last else []))
        record["chain"] = [hexed(sum(field.digest for field in fields))[:8] for fields in steps]
    if drawn := streams.digests(calls[0].since.moved_until(streams)):
        record["drawn"] = drawn
    return record | {"detail": _detail(calls, data if not batches else [])}


def _detail(calls: list[Call], data: list[FieldDigest]) -> Record:
    detail: Record = {}
    if data:
        # Field by field, since noise may stand beside the examples. Rows of one number would match by chance.
        rows = [row for field in data if "," in field.layout for row in field.rows[:_MAX_ROWS]]
        detail = {"rows": len(data[0].rows), "examples": pack_digests(rows[: 4 * _MAX_ROWS])}
    if any(call.layers for call in calls):
        detail["layers"] = {
            way: [row for call in calls for row in call.layer_rows(way)] for way in ("forward", "backward")
        }
    return detail


def _target_digest(target: torch.Tensor) -> str:
    return hexed(FieldDigest("target", target.view(1, -1).double()).digest)


def _criterion(loss: torch.Tensor) -> dict[str, Later[str]]:
    """The loss function and its target, from the top of the autograd graph: labels often never enter the model."""
    nodes: list[Any] = [loss.grad_fn]
    for node in nodes:
        saved = getattr(node, "_raw_saved_target", None)
        # A target that is packed away, as checkpointing does, can be unpacked only once.
        if saved is not None and getattr(saved, "unpack_hook", True) is None:
            name = re.sub(r"Backward\d*$", "", type(node).__name__)
            found = {"function": now(f"{name} ({_REDUCTIONS.get(getattr(node, '_saved_reduction', 1))})")}
            for _, target in strided([("target", node._saved_target)]):
                found["target"] = later(target, _target_digest)
            return found
        if node is not None and len(nodes) < _NODES_TO_SEARCH:
            nodes += [parent for parent, _ in node.next_functions if parent is not None]
    return {}


def _value_and_digest(loss: torch.Tensor) -> tuple[float, int]:
    loss = widened(loss)
    return float(loss.real.sum()), FieldDigest("", loss).digest


def describe_loss(tensors: Any, scale: Later[float | None]) -> Later[Record]:
    """`scale` is a gradient scaler's. The value is without it, and the digest is of the loss as backward gets it."""
    given = list(leaves(tensors))
    values = [later(tensor, _value_and_digest) for _, tensor in strided(given)]
    criterion = _criterion(given[0][1]) if given else {}
    return lambda: {
        "value": sum(each()[0] for each in values) / (scale() or 1),
        **({"scale": scale()} if scale() else {}),
        "digest": hexed(combine(*(each()[1] for each in values))),
        **{name: fact() for name, fact in criterion.items()},
    }
