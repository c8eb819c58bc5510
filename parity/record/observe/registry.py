"""Every parameter and buffer that the run has shown us. An entry's number is only its name in a trace or on a tape."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ...trace.format import Record, Summary, combine, hexed, pack, rounded, total
from ..digest.shards import is_distributed
from ..digest.summaries import SCHEME, Change, summarise, summarise_later, unchanged
from ..digest.tensors import Later, Unreadable, digests, is_transformed, layout, now, plain
from .entries import ChunkEntry, Entry, FlatEntry, Model

_WRAPPER_NAMES = {
    "_orig_mod",
    "_forward_module",
    "_original_module",
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
}
"""What the compiler, Fabric, checkpointing and FSDP put into a tensor's name."""


def _fingerprint(tensor: torch.Tensor) -> int | None:
    """In bfloat16, so that it outlasts a cast to that."""
    with contextlib.suppress(Unreadable):
        if tensor.is_floating_point():
            return digests([plain(tensor).bfloat16()[-1:] if tensor.dim() > 1 else plain(tensor).bfloat16()])[0]
    return None


class Draws:
    """Which values came out of the global random stream.

    A matrix is known by its last row, since an embedding's padding row is cleared after the draw.
    """

    def __init__(self) -> None:
        self._seen: set[int | None] = set()

    def add(self, tensor: torch.Tensor) -> None:
        self._seen.add(_fingerprint(tensor))

    def note(self, entries: list[Entry]) -> None:
        for entry in entries if self._seen else ():
            found = _fingerprint(entry.tensor if entry.working_copy is None else entry.working_copy)
            entry.drawn = found is not None and found in self._seen


def joint_digest(found: dict[Entry, int], changed_only: bool = False) -> str:
    """One digest for many tensors, whatever their names and order: each is known by its starting value.

    With `changed_only`, a tensor that still has that value adds nothing, so it may be missing from the other run.
    """
    pairs = (((entry.initial or (0,))[0], digest) for entry, digest in found.items())
    return hexed(sum(combine(start, now) for start, now in pairs if not (changed_only and start == now)))


def describe_stage(summaries: dict[Entry, Summary], changed_only: bool = False) -> Record:
    return {
        "digest": joint_digest({entry: summary[0] for entry, summary in summaries.items()}, changed_only),
        "sketch": total(summary[1] for summary in summaries.values()),
        "detail": pack({entry.number: summary for entry, summary in summaries.items()}),
    }


class TensorRegistry:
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
        self.retired: dict[Entry, Summary] = {}
        self._sharded: weakref.WeakKeyDictionary[torch.nn.Module, dict[str, Entry]] = weakref.WeakKeyDictionary()
        """By module and name, since the module holds another tensor while its weights are gathered."""
        self._flat: dict[int, list[Entry]] = {}
        self.handles: weakref.WeakSet[Any] = weakref.WeakSet()
        """Those of FullyShardedDataParallel's flat parameters that have no entries yet."""
        self.partitions: list[tuple[torch.Tensor, Sequence[tuple[torch.Tensor, Entry]]]] = []
        """Likewise DeepSpeed's, each with its parameters."""

    def known(self, module: torch.nn.Module) -> Model | None:
        model = self._models.get(id(module))
        return model if model and model.module() is module else None

    def is_new(self, tensor: torch.Tensor) -> bool:
        return id(tensor) not in self._by_identity

    def parameter(self, tensor: torch.Tensor) -> Entry:
        if self.is_new(tensor):
            chunk = getattr(tensor, "ds_tensor", None)  # One that DeepSpeed's ZeRO 3 has sharded, and does not train.
            frozen = chunk is not None and not tensor.requires_grad
            self._add(id(tensor), ChunkEntry(tensor, chunk, 0) if frozen else Entry("parameter", {"": tensor}, ""))
        entry: Entry = self._by_identity[id(tensor)]
        return entry

    def parameters(self, tensor: torch.Tensor) -> list[Entry]:
        """What an optimizer trains with this tensor, which may be a flat one that holds many."""
        self._unpack()
        return self._flat.get(id(tensor)) or [self.parameter(tensor)]

    def find_masters(self, model: Model, stepped: list[torch.Tensor]) -> None:
        """A tensor that only an optimizer has is the master of the model's first free parameter with its values."""
        taken = set(map(id, stepped))
        free = [e for e in model.entries if e.kind == "parameter" and id(e.tensor) not in taken and not e.piece()]
        for master in filter(self.is_new, stepped):
            alike = (entry for entry in free if entry.tensor.shape == master.shape and entry.tensor.requires_grad)
            if entry := next((each for each in alike if torch.equal(master.to(each.tensor), each.tensor)), None):
                entry.master, self._by_identity[id(master)] = master, entry
                free.remove(entry)

    def _unpack(self) -> None:
        # A set has no order, and every rank must number its tensors alike.
        for handle in sorted(self.handles, key=lambda handle: handle._parity_order) if self.handles else ():
            flat = handle.flat_param
            entries = self._flat[id(flat)] = []
            for index, (key, module, _) in enumerate(flat._param_infos):
                # With use_orig_params the optimizer holds views of the flat tensor, and otherwise that tensor itself.
                identity = (id(flat), index) if flat._params is None else id(flat._params[index])
                entries.append(self._add(identity, FlatEntry(handle, index)))
                self._sharded.setdefault(module, {})[key] = entries[-1]
            for key, module, _, first_key, first, _ in flat._shared_param_infos:
                self._sharded.setdefault(module, {})[key] = self._sharded[first][first_key]
            self.handles.discard(handle)
        while self.partitions:
            partition, shares = self.partitions.pop(0)
            if all(self.is_new(parameter) for parameter, _ in shares):
                self._flat[id(partition)] = [self._add(id(parameter), entry) for parameter, entry in shares]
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
            self._see_through_unshard(inner)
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

    def _see_through_unshard(self, module: Any) -> None:
        """After unshard(), fully_shard's modules hold gathered tensors, whose memory it frees after the call."""
        state = module._get_fsdp_state() if hasattr(module, "_get_fsdp_state") else None
        groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        for each in (each for group in groups if group for each in group.fsdp_params):
            info = each._module_info
            for owner, key in zip((info.module, *info.shared_modules), (info.param_name, *info.shared_param_names)):
                if not is_distributed(owner._parameters[key]):
                    self._sharded.setdefault(owner, {})[key] = self.parameter(each.sharded_param)

    def _own(self, module: torch.nn.Module, hollow: bool) -> dict[str, Entry]:
        found = dict(self._sharded.get(module, {})) if self._sharded else {}
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is None or (tensor.is_meta and hollow) or key in found or id(tensor) in self._flat:
                continue
            if key in module._parameters:
                found[key] = self.parameter(tensor)
            else:
                kind = "cache" if key in module._non_persistent_buffers_set else "buffer"
                # By its place, since `.to()` and assignment put another tensor there.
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

    def read(self, entries: Iterable[Entry], gradients: bool = False) -> dict[Entry, Summary]:
        return self.read_later(entries, gradients)()

    def read_later(self, entries: Iterable[Entry], gradients: bool = False) -> Later[dict[Entry, Summary]]:
        tensors = {}
        for entry in entries:
            tensor = entry.grad if gradients else entry.tensor
            if tensor is not None and not torch.nn.parameter.is_lazy(tensor):
                tensors[entry] = tensor
        return self.summarise(tensors)

    def summarise(self, tensors: dict[Entry, torch.Tensor], change: Change = unchanged) -> Later[dict[Entry, Summary]]:
        try:
            entries, found = list(tensors), summarise_later(list(tensors.values()), change=change)
        except Unreadable:
            return now(self._read_the_rest(tensors))
        return lambda: dict(zip(entries, found()))

    def _read_the_rest(self, tensors: dict[Entry, torch.Tensor]) -> dict[Entry, Summary]:
        result, unreadable = {}, []
        for entry, tensor in tensors.items():
            try:
                result[entry] = summarise([plain(tensor)])[0]
            except Unreadable as error:
                unreadable.append(((entry.names or ["a parameter"])[0], error))
        if not any(spot.startswith(("sharded", "wrapped")) for spot in self.blind):
            name, kind = unreadable[0]
            self.blind.add(f"wrapped parameters ({name} is a {kind}, and {len(unreadable) - 1} more)")
        return result

    def note_initial(self, entries: list[Entry]) -> None:
        if not entries:
            return
        if any(hasattr(entry.tensor, "ds_id") for entry in entries):  # It is empty between calls.
            self.blind.add("sharded parameters (DeepSpeed ZeRO 3, outside its optimizer)")
        for entry, summary in self.read(entries).items():
            piece = entry.piece()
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

    def final(self) -> Record:
        live = self.read(entry for entry in self._by_identity.values() if entry.kind != "cache")
        return describe_stage(live | {e: s for e, s in self.retired.items() if e.kind != "cache"}, changed_only=True)
