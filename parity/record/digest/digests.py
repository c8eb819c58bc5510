"""Digests and sketches of tensors. Nothing here changes a tensor, draws a random number or needs NumPy."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from xxhash import xxh3_64, xxh3_64_intdigest

from ...trace.format import PROJECTIONS, Summary, hexed
from ...trace.format import combine as combine
from ..devices import matmul_precision
from .shards import local

_functorch = torch._C._functorch
is_transformed = _functorch.is_functorch_wrapped_tensor
_WIDTH = 4096
_CACHED_ROWS = 128
_COPY_BYTES = 1 << 26
_PROBE_ELEMENTS = 1024
_MAX_ROWS = 8192


class Unreadable(Exception):
    """A tensor whose values are not all in this process's memory."""


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """What lies under vmap's and grad's wrappers, with the dimensions that vmap hides in front."""
    if not is_transformed(tensor):
        return tensor
    inner = _functorch.get_unwrapped(tensor)
    values, hidden = _unwrapped(inner), _functorch.maybe_get_bdim(tensor)
    outer = values.dim() - inner.dim()
    return values.detach().movedim(outer + hidden, outer) if hidden > 0 else values


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, dense, contiguous and outside autograd. Of a sharded tensor, this rank's."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        tensor = local(tensor)
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if wrapper or torch.nn.parameter.is_lazy(tensor):
            raise Unreadable(type(tensor).__name__)
        tensor = tensor.as_subclass(torch.Tensor)
    if is_transformed(tensor):
        return plain(_unwrapped(tensor))
    if tensor.is_meta:
        raise Unreadable("tensor without data")
    tensor = tensor.detach()
    if tensor.is_nested:
        tensor = torch.cat([part.flatten() for part in tensor.unbind()])
    elif tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    elif tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    return tensor.contiguous()


@functools.lru_cache(maxsize=4096)
def _array(size: int) -> Any:
    """ctypes builds a class for each size, which costs more than hashing a small tensor."""
    return ctypes.c_char * size


def memory_of(tensor: torch.Tensor) -> memoryview:
    """Valid only while `tensor`, a plain CPU tensor, is alive."""
    size = tensor.nbytes
    return memoryview(_array(size).from_address(tensor.data_ptr()) if size else b"").cast("B")


def copied_together(tensors: Sequence[torch.Tensor]) -> Iterator[memoryview]:
    """Each tensor's bytes, through one copy to the host for every 64 MB: each copy makes a GPU wait."""
    start = 0
    while start < len(tensors):
        parts: list[torch.Tensor] = []
        size = 0
        while start < len(tensors) and size < _COPY_BYTES and (not parts or tensors[start].device == parts[0].device):
            parts.append(tensors[start].as_strided([tensors[start].numel()], [1]).view(torch.uint8))
            size, start = size + len(parts[-1]), start + 1
        joined = (torch.cat(parts) if len(parts) > 1 else parts[0]).cpu()
        memory = memory_of(joined)
        for part in parts:
            yield memory[: len(part)]
            memory = memory[len(part) :]


def memories(tensors: Sequence[torch.Tensor]) -> Iterator[memoryview]:
    return map(memory_of, tensors) if all(tensor.is_cpu for tensor in tensors) else copied_together(tensors)


def of_text(value: object) -> int:
    return xxh3_64_intdigest(repr(value).encode())


def layout(tensor: torch.Tensor, shape: tuple[int, ...] | None = None) -> str:
    return _layout(tensor.dtype, tensor.shape if shape is None else shape)


@functools.lru_cache(maxsize=4096)
def _layout(dtype: torch.dtype, shape: tuple[int, ...]) -> str:
    return f"{str(dtype)[6:]}[{','.join(map(str, shape))}]"


def digests(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Sensitive to every bit, to order, and to dtype and shape."""
    tensors = [plain(tensor) for tensor in tensors]
    return _digests(tensors)


def _digests(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [
        xxh3_64_intdigest(layout(tensor).encode(), xxh3_64_intdigest(memory))
        for memory, tensor in zip(memories(tensors), tensors)
    ]


def content_digest(tensor: torch.Tensor) -> int:
    """Of a plain tensor's bytes, in whatever shape."""
    return next(map(xxh3_64_intdigest, memories([tensor])))


def row_digests(tensor: torch.Tensor) -> list[int]:
    """One digest for each example of a plain tensor. Integer rows lose their trailing zeros, which are padding."""
    tensor = tensor.cpu()
    memory = memory_of(tensor)
    if not tensor.dim() or not len(memory) or len(tensor) > _MAX_ROWS:
        return [xxh3_64_intdigest(memory)]
    step = len(memory) // len(tensor)
    rows = (memory[start : start + step] for start in range(0, len(memory), step))
    if tensor.is_floating_point():
        return list(map(xxh3_64_intdigest, rows))
    return [xxh3_64_intdigest(bytes(row).rstrip(b"\0")) for row in rows]


def probe(tensors: Sequence[torch.Tensor]) -> int:
    """A digest of the first elements of each tensor, in any order: a cheap sign that they were changed as a whole."""
    dense = [plain(tensor) for tensor in tensors if tensor.layout == torch.strided]
    if not all(tensor.is_cpu for tensor in dense):
        dense = [tensor.view(-1)[:_PROBE_ELEMENTS] for tensor in dense]
    heads = (memory[: _PROBE_ELEMENTS * tensor.element_size()] for memory, tensor in zip(memories(dense), dense))
    return sum(map(xxh3_64_intdigest, heads))


def sampled(tensors: Sequence[torch.Tensor]) -> str | None:
    try:
        return hexed(probe(tensors))
    except Unreadable:
        return None


@functools.lru_cache(maxsize=256)
def fixed_weights(count: int, salt: int, device: torch.device) -> torch.Tensor:
    """Fixed signed numbers of about unit size, from integer arithmetic so that every machine gets the same."""
    prime = 2_147_483_647
    mixed = (torch.arange(count, device="cpu") * 48_271 + 7919 * salt + 12_345) % prime
    for _ in range(3):
        mixed = (mixed * mixed % prime * 1_103_515_245 + mixed) % prime
    return ((mixed % 2 * 2 - 1) * (mixed // 2 % 1024 + 512) / 1065).float().to(device)


def product(values: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """`values @ weights` in whole float32, though the script may allow TF32 or bfloat16 in matrix products."""
    if values.is_cpu and matmul_precision() == "highest":
        return values @ weights
    if weights.dim() == 1:
        return (values * weights).sum(-1)
    return torch.stack([(values * column).sum(-1) for column in weights.unbind(1)], -1)


def _fold(tensor: torch.Tensor, folded: torch.Tensor) -> torch.Tensor:
    """Fold a tensor's rows into `folded` with signed weights, and return its sum of squares."""
    if tensor.dtype != torch.float32:
        tensor = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).float()
    flat = tensor.view(-1)
    rows, rest = divmod(flat.numel(), _WIDTH)
    if rows:
        folded.copy_(product(flat[: rows * _WIDTH].view(rows, _WIDTH).t(), fixed_weights(rows, 1, flat.device)))
    if rest:
        folded[:rest].add_(flat[-rest:])
    return torch.dot(flat, flat)


def _fold_and_hash(tensor: torch.Tensor, folded: torch.Tensor) -> tuple[float, int]:
    """`_fold` and the digest, for a float32 tensor on the CPU. A piece at a time, so that memory is read only once."""
    flat, memory, state, squares = tensor.view(-1), memory_of(tensor), xxh3_64(), 0.0
    rows, rest = divmod(len(memory) // 4, _WIDTH)
    for first in range(0, rows, _CACHED_ROWS):
        last = min(rows, first + _CACHED_ROWS)
        state.update(memory[first * _WIDTH * 4 : last * _WIDTH * 4])
        piece = flat[first * _WIDTH : last * _WIDTH]
        folded.addmv_(piece.view(-1, _WIDTH).t(), fixed_weights(rows, 1, flat.device)[first:last])
        squares += piece.dot(piece).item()
    if rest:
        state.update(memory[-rest * 4 :])
        if rows:
            flat = flat[-rest:]
            folded[:rest].add_(flat)
        else:
            memory_of(folded)[: rest * 4] = memory
        squares += flat.dot(flat).item()
    return squares, xxh3_64_intdigest(layout(tensor).encode(), state.intdigest())


def _summarise_alike(tensors: list[torch.Tensor], in_pieces: bool, digest: bool) -> list[Summary]:
    device = tensors[0].device
    folded = torch.zeros(len(tensors), _WIDTH, dtype=torch.float32, device=device)
    if in_pieces:
        sums, found = zip(*map(_fold_and_hash, tensors, folded))
        squares = torch.tensor(sums, dtype=torch.float32, device=device)
    else:
        squares = torch.stack(list(map(_fold, tensors, folded)))
        found = tuple(_digests(tensors) if digest else [0] * len(tensors))
    projected = product(folded, fixed_weights(_WIDTH * PROJECTIONS, 2, device).view(_WIDTH, PROJECTIONS))
    return list(zip(found, torch.cat([squares.sqrt()[:, None], projected], 1).tolist()))


def row_measures(tensor: torch.Tensor) -> list[list[float]]:
    """For each row of a plain tensor: its sum of squares, and its projections.

    Values are compressed by asinh first, so that a mask of -1e9 or -inf does not drown the others.
    """
    count = len(tensor) if tensor.dim() and 0 < len(tensor) <= _MAX_ROWS else 1
    rows, found = tensor.view(count, tensor.numel() // count), []
    width = min(_WIDTH, rows.shape[1])
    projections = fixed_weights(_WIDTH * PROJECTIONS, 2, tensor.device).view(_WIDTH, PROJECTIONS)[:width]
    with torch._C._DisableAutocast():
        for part in rows.split(max(1, (1 << 22) // max(1, rows.shape[1]))):
            part = part.float().clamp(-1e30, 1e30).asinh_()
            squares = torch.linalg.vector_norm(part, dim=1, keepdim=True).square_()
            if part.shape[1] > _WIDTH:
                part = torch.nn.functional.pad(part, (0, -part.shape[1] % _WIDTH)).view(len(part), -1, _WIDTH)
                part = product(part.transpose(1, 2), fixed_weights(part.shape[1], 1, part.device))
            found += torch.cat([squares, product(part, projections)], 1).tolist()
    return found


def summarise(tensors: Sequence[torch.Tensor], digest: bool = True) -> list[Summary]:
    """Each tensor's digest and sketch. The gap between two sketches estimates the distance between the tensors."""
    groups: dict[tuple[torch.device, bool], dict[int, torch.Tensor]] = {}
    for place, tensor in enumerate(map(plain, tensors)):
        in_pieces = digest and tensor.is_cpu and tensor.dtype == torch.float32
        groups.setdefault((tensor.device, in_pieces), {})[place] = tensor
    result: dict[int, Summary] = {}
    with torch._C._DisableAutocast():
        for (_, in_pieces), group in groups.items():
            result.update(zip(group, _summarise_alike(list(group.values()), in_pieces, digest)))
    return [result[place] for place in range(len(tensors))]
