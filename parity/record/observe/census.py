"""Every parameter and buffer that the run has shown us, numbered in the order that they appeared."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from ...trace.format import Record, Summary, hexed, pack, rounded, total
from ..digest.digests import Unreadable, combine, digests, is_transformed, layout, of_text, plain
from ..digest.shards import is_distributed
from ..digest.summaries import SCHEME, summarise, summarise_later
from ..digest.transfers import Later, now
from .draws import Draws
from .entries import Entry, FlatEntry, PartitionEntry

_WRAPPER_NAMES = {
    "_orig_mod",
    "_forward_module",
    "_original_module",
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
}


def _signature(module: torch.nn.Module) -> int:
    """The same for the same architecture, under any names."""
    return of_text(sorted(tuple(p.shape) for p in module.parameters() if not torch.nn.parameter.is_lazy(p)))


class Model:
    """A module that was called from outside any other."""

    def __init__(self, module: torch.nn.Module, entries: list[Entry]) -> None:
        self.module, self.entries = weakref.ref(module), entries
        self.signature = _signature(module)
        self._parts: dict[int, int] = {}
        self.weighted = (
            any(entry.kind == "parameter" for entry in entries) or next(module.parameters(), None) is not None
        )
        self.packed = {id(entry.owner()) for entry in entries if isinstance(entry, FlatEntry)}
        """The modules inside whose weights are kept in a flat tensor elsewhere."""
        self.trained_on = False

    def part_signature(self, part: torch.nn.Module) -> int:
        if id(part) not in self._parts:
            self._parts[id(part)] = _signature(part)
        return self._parts[id(part)]

    def holds(self, other: Model) -> bool:
        """Whether `other` is this model, or a part of it that a script calls by itself."""
        return other is self or set(other.entries) < set(self.entries)


class Census:
    def __init__(self, blind: set[str]) -> None:
        self.blind = blind
        self.entries: list[Entry] = []
        self.module_names: dict[int, str] = {}
        self.loaded: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        """Tensors that were filled from a state dict."""
        self.draws = Draws()
        self.fresh: list[Entry] = []
        """Entries that the trace has not described yet."""
        self.buffers: list[Entry] = []
        self._by_identity: dict[Any, Entry] = {}
        self._models: dict[int, Model] = {}
        self._labels: Counter[str] = Counter()
        self.retired: dict[int, Summary] = {}
        self._sharded: weakref.WeakKeyDictionary[torch.nn.Module, dict[str, Entry]] = weakref.WeakKeyDictionary()
        """By module and name, since the module holds another tensor while its weights are gathered."""
        self._flat: dict[int, list[Entry]] = {}
        self.handles: weakref.WeakSet[Any] = weakref.WeakSet()
        """Those of FullyShardedDataParallel's flat parameters that have no entries yet."""
        self.partitions: list[tuple[torch.Tensor, list[tuple[torch.Tensor, int]]]] = []
        """Likewise DeepSpeed's, each with its parameters and where they start in it."""

    def known(self, module: torch.nn.Module) -> Model | None:
        model = self._models.get(id(module))
        return model if model and model.module() is module else None

    def is_new(self, tensor: torch.Tensor) -> bool:
        return id(tensor) not in self._by_identity

    def parameter(self, tensor: torch.Tensor) -> Entry:
        return self._by_identity.get(id(tensor)) or self._add(id(tensor), Entry("parameter", {"": tensor}, ""))

    def parameters(self, tensor: torch.Tensor) -> list[Entry]:
        """What an optimizer trains with this tensor, which may be a flat one that holds many."""
        self._unpack()
        return self._flat.get(id(tensor)) or [self.parameter(tensor)]

    def _unpack(self) -> None:
        for handle in sorted(self.handles, key=lambda handle: handle._parity_order) if self.handles else ():
            flat = handle.flat_param
            entries = self._flat[id(flat)] = []
            for index, (key, module, _) in enumerate(flat._param_infos):
                identity = (id(flat), index) if flat._params is None else id(flat._params[index])
                entries.append(self._add(identity, FlatEntry(handle, index)))
                self._sharded.setdefault(module, {})[key] = entries[-1]
            for key, module, _, first_key, first, _ in flat._shared_param_infos:
                self._sharded.setdefault(module, {})[key] = self._sharded[first][first_key]
            self.handles.discard(handle)
        while self.partitions:
            partition, offsets = self.partitions.pop(0)
            if all(self.is_new(parameter) for parameter, _ in offsets):
                self._flat[id(partition)] = [self._add(id(p), PartitionEntry(p, partition, at)) for p, at in offsets]
            else:
                self.blind.add("sharded parameters (DeepSpeed ZeRO, set up after the model was first called)")

    def slot(self, name: str, tensor: torch.Tensor) -> Entry:
        """A weight that may be no parameter, and another tensor after each step. It is then known by its place."""
        if isinstance(tensor, torch.nn.Parameter) and (name not in self._by_identity or not self.is_new(tensor)):
            return self.parameter(tensor)
        entry = self._by_identity.get(name) or self._add(name, Entry("parameter", {}, ""))
        entry.names, entry.holder[""] = [name], plain(tensor) if is_transformed(tensor) else tensor
        return entry

    def _add(self, identity: Any, entry: Entry) -> Entry:
        self._by_identity[identity], entry.number = entry, len(self.entries)
        self.entries.append(entry)
        self.fresh.append(entry)
        if entry.kind == "buffer":
            self.buffers.append(entry)
        return entry

    def adopt(self, module: torch.nn.Module, hollow: bool = False) -> Model:
        """Number and name a module's tensors. The first module to show a tensor names it.

        A `hollow` module is given its tensors for each call, and may have none of its own.
        """
        found: dict[Entry, list[str]] = {}
        self._unpack()
        for path, inner in module.named_modules(remove_duplicate=False):
            path = ".".join(part for part in path.split(".") if part not in _WRAPPER_NAMES)
            self.module_names.setdefault(id(inner), path or type(inner).__name__)
            for key, entry in self._own(inner, hollow).items():
                entry.owner = weakref.ref(inner)
                found.setdefault(entry, []).append(f"{path}.{key}" if path else key)
        if unnamed := [entry for entry in found if not entry.names]:
            self._retire()
            label = type(module).__name__
            self._labels[label] += 1
            for entry in unnamed:
                entry.names = found[entry]
                entry.model = label if self._labels[label] == 1 else f"{label}#{self._labels[label]}"
        model = self._models[id(module)] = Model(module, list(found))
        return model

    def _own(self, module: torch.nn.Module, hollow: bool) -> dict[str, Entry]:
        found = dict(self._sharded.get(module, {})) if self._sharded else {}
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is None or (tensor.is_meta and hollow) or key in found or id(tensor) in self._flat:
                continue
            if key in module._parameters:
                found[key] = self.parameter(tensor)
            else:
                kind = "cache" if key in module._non_persistent_buffers_set else "buffer"
                identity = (id(module._buffers), key)
                found[key] = self._by_identity.get(identity) or self._add(identity, Entry(kind, module._buffers, key))
            if is_distributed(tensor):
                self._sharded.setdefault(module, {})[key] = found[key]
        return found

    def _retire(self) -> None:
        """Let go of the tensors of models that are gone, or a script that trains many would run out of memory."""
        gone = {key: e for key, e in self._by_identity.items() if e.described and e.owner and e.owner() is None}
        self.retired.update(self.read(gone.values()))
        for key, entry in gone.items():
            entry.holder = {}
            del self._by_identity[key]
        self.buffers = [entry for entry in self.buffers if entry.holder]

    def read(self, entries: Iterable[Entry], gradients: bool = False) -> dict[int, Summary]:
        return self.read_later(entries, gradients)()

    def read_later(self, entries: Iterable[Entry], gradients: bool = False) -> Later[dict[int, Summary]]:
        tensors = {}
        for entry in entries:
            tensor = entry.grad if gradients else entry.tensor
            if tensor is not None and not torch.nn.parameter.is_lazy(tensor):
                tensors[entry.number] = tensor
        return self.summarise(tensors)

    def summarise(self, tensors: dict[int, torch.Tensor]) -> Later[dict[int, Summary]]:
        try:
            numbers, found = list(tensors), summarise_later(list(tensors.values()))
        except Unreadable:
            return now(self._read_the_rest(tensors))
        return lambda: dict(zip(numbers, found()))

    def _read_the_rest(self, tensors: dict[int, torch.Tensor]) -> dict[int, Summary]:
        result, unreadable = {}, []
        for number, tensor in tensors.items():
            try:
                result[number] = summarise([plain(tensor)])[0]
            except Unreadable as error:
                unreadable.append(((self.entries[number].names or ["a parameter"])[0], error))
        if not any(spot.startswith(("sharded", "wrapped")) for spot in self.blind):
            name, kind = unreadable[0]
            self.blind.add(f"wrapped parameters ({name} is a {kind}, and {len(unreadable) - 1} more)")
        return result

    def note_draws(self, entries: list[Entry]) -> None:
        for entry in entries:
            entry.drawn = (entry.tensor if entry.working_copy is None else entry.working_copy) in self.draws

    def note_initial(self, entries: list[Entry]) -> None:
        if not entries:
            return
        for entry in entries:
            if hasattr(entry.tensor, "ds_id"):
                self.blind.add("sharded parameters (DeepSpeed ZeRO 3)")
        for number, summary in self.read(entries).items():
            entry, piece = self.entries[number], self.entries[number].piece()
            entry.initial, entry.layout = summary, layout(entry.tensor, entry.shape)
            entry.shard = piece.name if piece else ""
            entry.on_the_host = digests([entry.tensor])[0] if SCHEME.folds else None

    def describe_fresh(self) -> list[Record]:
        described = []
        for entry in self.fresh:
            digest, sketch = entry.initial or (0, total([]))
            names = entry.names or [f"parameter {entry.number}"]
            description = {"name": names[0], "model": entry.model, "kind": entry.kind, "layout": entry.layout}
            optional = {
                "ties": names[1:],
                "loaded": id(entry.tensor) in self.loaded,
                "drawn": entry.drawn,
                "shard": entry.shard,
                "xxh3": entry.on_the_host and hexed(entry.on_the_host),
            }
            described.append(
                {**description, "digest": hexed(digest), "sketch": rounded(sketch)}
                | {key: value for key, value in optional.items() if value}
            )
            entry.described = True
        self.fresh = []
        return described

    def joint_digest(self, found: dict[int, int], changed_only: bool = False) -> str:
        """One digest for many tensors, whatever their names and order: each is known by its starting value.

        With `changed_only`, a tensor that still has that value adds nothing, so it may be missing from the other run.
        """
        pairs = (((self.entries[number].initial or (0,))[0], digest) for number, digest in found.items())
        return hexed(sum(combine(start, now) for start, now in pairs if not (changed_only and start == now)))

    def stage(self, summaries: dict[int, Summary], changed_only: bool) -> Record:
        return {
            "digest": self.joint_digest({number: summary[0] for number, summary in summaries.items()}, changed_only),
            "sketch": total(summary[1] for summary in summaries.values()),
            "detail": pack(summaries),
        }

    def final(self) -> Record:
        live = self.read(entry for entry in self._by_identity.values() if entry.kind != "cache")
        return self.stage(live | {n: s for n, s in self.retired.items() if self.entries[n].kind != "cache"}, True)
