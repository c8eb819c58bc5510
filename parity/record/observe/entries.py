"""A tensor's one identity in the recorder, wherever its values are kept, and the models that own tensors."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from ...trace.format import Summary
from ..digest.fields import leaves
from ..digest.shards import Piece, local, piece_of
from ..digest.tensors import of_text


class Entry:
    """Tied weights are one entry with several names."""

    def __init__(self, kind: str, holder: dict[str, Any], key: str) -> None:
        self.number, self.kind = 0, kind
        # Through the dictionary that holds it, because `.to()` and assignment replace a buffer.
        self.holder, self.key = holder, key
        self.names: list[str] = []
        self.model = ""
        self.owner: Any = None
        self.initial: Summary | None = None
        self.on_the_host: int | None = None
        """The starting values' XXH3 digest, where the trace has another scheme."""
        self.layout = self.shard = ""
        self.described = self.drawn = False
        self.slice: Piece | None = None
        """Given where the script has cut a whole tensor by hand."""
        self.master: torch.Tensor | None = None
        """Given where the optimizer steps on a copy that the script keeps for that."""

    @property
    def tensor(self) -> torch.Tensor:
        tensor = self.holder.get(self.key)
        return torch.empty(0) if tensor is None else tensor if self.master is None else self.master

    @property
    def grad(self) -> torch.Tensor | None:
        return self.tensor.grad

    @property
    def working_copy(self) -> torch.Tensor | None:
        """The whole tensor that the model computes with, where the optimizer steps on another."""
        return None if self.master is None else self.holder.get(self.key)

    def overwrite(self, values: torch.Tensor) -> None:
        """What this rank holds."""
        local(self.tensor).data.copy_(values)

    def piece(self, gradient: bool = False) -> Piece | None:
        return self.slice or piece_of(self.grad if gradient else self.tensor)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the whole, where this rank has a piece."""
        piece = self.piece()
        return piece.whole if piece else tuple(self.tensor.shape)


class FlatEntry(Entry):
    """A parameter that FullyShardedDataParallel has packed with others into one flat tensor."""

    def __init__(self, handle: Any, index: int) -> None:
        super().__init__("parameter", {"": handle.flat_param}, "")
        flat, self._index = handle.flat_param, index
        place, self._whole = flat._shard_param_infos[index], tuple(flat._shapes[index])
        first, start = (place.offset_in_shard, place.intra_param_start_idx) if place.in_shard else (0, 0)
        count = place.numel_in_shard or 0
        self._slice = slice(first, first + count)
        self._piece = Piece(self._whole, (((start, start + count),),), True) if handle.uses_sharded_strategy else None

    def _shard(self) -> torch.Tensor:
        flat = self.holder[""]
        # During forward and backward, the flat parameter itself is the gathered whole.
        shard: torch.Tensor = getattr(flat, "_local_shard", flat).data
        return shard

    def _shaped(self, values: torch.Tensor) -> torch.Tensor:
        return values.view(-1 if self._piece else self._whole)

    @property
    def tensor(self) -> torch.Tensor:
        return self._shaped(self._shard()[self._slice]) if self.holder else torch.empty(0)

    @property
    def grad(self) -> torch.Tensor | None:
        """None under no_sync, where a rank has a whole gradient of its own."""
        flat = self.holder[""]
        if flat._params is not None:  # use_orig_params
            own = flat._params[self._index].grad
            return self._shaped(own) if own is not None and own.numel() == self.tensor.numel() else None
        sharded = flat.grad is not None and flat.grad.numel() == self._shard().numel()
        return self._shaped(flat.grad[self._slice]) if sharded else None

    def piece(self, gradient: bool = False) -> Piece | None:
        return self._piece


class PartitionEntry(Entry):
    """A parameter of which DeepSpeed's ZeRO has copied this rank's share into the flat tensor that it steps on."""

    def __init__(self, parameter: torch.Tensor, partition: torch.Tensor, offset: int) -> None:
        """The parameter starts `offset` after the partition, which may be negative."""
        super().__init__("parameter", {"": partition, "whole": parameter}, "")
        first, last = (min(max(place, 0), partition.numel()) for place in (offset, offset + parameter.numel()))
        self._slice, span = slice(first, last), (first - offset, last - offset) if last > first else (0, 0)
        self._piece = Piece(tuple(parameter.shape), ((span,),), True)

    @property
    def tensor(self) -> torch.Tensor:
        return self.holder[""].data[self._slice] if self.holder else torch.empty(0)

    @property
    def grad(self) -> torch.Tensor | None:
        """There is one only during the step."""
        gradient = self.holder[""].grad
        return None if gradient is None else gradient[self._slice]

    @property
    def working_copy(self) -> torch.Tensor | None:
        return self.holder.get("whole")

    def overwrite(self, values: torch.Tensor) -> None:
        """The ranks exchange their shares of the working copy after the step."""
        super().overwrite(values)
        self.holder["whole"].data.view(-1)[slice(*self._piece.spans[0][0])].copy_(values)

    def piece(self, gradient: bool = False) -> Piece | None:
        return self._piece


class ChunkEntry(PartitionEntry):
    """Under ZeRO 3, each rank has one chunk of each parameter, and the parameter itself is empty between calls."""

    def __init__(self, parameter: Any, partition: Any, offset: int) -> None:
        """The chunk starts `offset` after the partition."""
        Entry.__init__(self, "parameter", {"": partition, "chunked": parameter}, "")
        size, place = parameter.ds_tensor.ds_numel, torch.distributed.get_rank(parameter.ds_process_group)
        first, last = (min(size * n, parameter.ds_numel) for n in (place, place + 1))
        self._slice = slice(offset, offset + last - first)
        self._piece = Piece(tuple(parameter.ds_shape), (((first, last) if last > first else (0, 0),),), True)

    def overwrite(self, values: torch.Tensor) -> None:
        Entry.overwrite(self, values)
        self.holder["chunked"].ds_tensor.data[: len(values)].copy_(values)


def is_wrapper(module: torch.nn.Module) -> bool:
    """Whether a call of this module only passes through to the real model, or to a step that calls it."""
    name = type(module).__name__
    return isinstance(module, torch.nn.parallel.DistributedDataParallel) or name == "_FabricModule" or gathers(module)


def gathers(module: torch.nn.Module) -> bool:
    """Whether it is a FullyShardedDataParallel, inside whose call the model holds other tensors than its own."""
    return "_fsdp_wrapped_module" in module._modules


def is_redirected(module: torch.nn.Module) -> bool:
    """Under DDP, Lightning calls its module with `forward` swapped for the training or validation step."""
    return "forward" in vars(module) and hasattr(module, "training_step")


def has_no_data(arguments: Any) -> bool:
    """Whether a call only works out shapes, on the meta device or on fake tensors."""
    tensors = [tensor for _, tensor in leaves(arguments)]
    return bool(tensors) and all(tensor.is_meta or type(tensor).__name__ == "FakeTensor" for tensor in tensors)


def has_packed_weights(module: torch.nn.Module) -> bool:
    """Whether it has weights that are no parameters: quantised, or frozen into a TorchScript graph."""
    if isinstance(module, torch.jit.ScriptModule) and not hasattr(module, "training"):  # Freezing removes the flag.
        return True
    if any(buffer.dim() > 1 and buffer.dtype in (torch.int8, torch.uint8) for buffer in module.buffers()):
        return True
    return any(hasattr(inner, "_packed_params") or hasattr(inner, "_all_weight_values") for inner in module.modules())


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
        self.trained_on = self.draws_in_eval = False
        self.drops_in_eval: bool | None = None

    def part_signature(self, part: torch.nn.Module) -> int:
        if id(part) not in self._parts:
            self._parts[id(part)] = _signature(part)
        return self._parts[id(part)]

    def holds(self, other: Model) -> bool:
        """Whether `other` is this model, or a part of it that a script calls by itself."""
        return other is self or set(other.entries) < set(self.entries)
