"""Reads any kind of tensor, brings it to the host and digests it.

Nothing here changes a tensor, draws a random number or needs NumPy.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import Callable, TypeVar

import torch
from xxhash import xxh3_64_intdigest

from ...trace.format import hexed
from .shards import local

T = TypeVar("T")
Later = Callable[[], T]

_functorch = torch._C._functorch
is_transformed = _functorch.is_functorch_wrapped_tensor
_ORDINARY = (torch.Tensor, torch.nn.Parameter)
_COPY_BYTES = 1 << 24
PROBE_ELEMENTS = 1024
_MAX_ROWS, _REMEMBERED_BYTES = 8192, 1 << 18
_ANY_SIZE = ctypes.c_char * (1 << 40)
"""ctypes builds a class for each size, which costs more than hashing a small tensor."""


def now(value: T) -> Later[T]:
    return lambda: value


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


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory can be read as it lies, which is so of nearly all. It may still be in autograd."""
    return (
        type(tensor) in _ORDINARY
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized or is_transformed(tensor))
        and tensor.is_contiguous()
        and not (tensor.is_neg() or tensor.is_conj())
    )


def has_sparse_rows(tensor: torch.Tensor) -> bool:
    """As an embedding's gradient has."""
    return tensor.is_sparse and type(tensor) in _ORDINARY and tensor.sparse_dim() == 1


def flat_part(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    """`tensor.flatten()[start:stop]`, without the copy of it all that a transposed tensor would need."""
    if tensor.is_contiguous():
        flat = tensor.as_strided([count := tensor.numel()], [1])
        return flat[start:stop] if start or stop < count else flat
    stop, width = min(stop, tensor.numel()), tensor.numel() // len(tensor)
    first, last = -(-start // width), stop // width
    if first > last:
        return flat_part(tensor[last], start - last * width, stop - last * width)
    head = [flat_part(tensor[first - 1], start % width, width)] if start % width else []
    tail = [flat_part(tensor[last], 0, stop % width)] if stop % width else []
    return torch.cat([*head, tensor[first:last].reshape(-1), *tail])


def pieces(tensor: torch.Tensor, size: int) -> Iterator[torch.Tensor]:
    """A tensor's values, `size` at a time. One with sparse rows is never made dense as a whole."""
    count = tensor.numel()
    if not tensor.is_sparse or not count:
        tensor = dense(tensor)
        yield from (flat_part(tensor, start, start + size) for start in range(0, count or 1, size))
        return
    values, width = tensor.detach()._values(), count // len(tensor)
    rows, places = tensor._indices()[0].unique(return_inverse=True)
    sums = torch.sparse_coo_tensor(places[None], values, (len(rows), *values.shape[1:]), check_invariants=False)
    full, listed = sums.to_dense().view(len(rows), width), rows.tolist()
    for start in range(0, count, size):
        first, last = start // width, -(-min(count, start + size) // width)
        block, among = (
            full.new_zeros(last - first, width),
            slice(bisect_left(listed, first), bisect_left(listed, last)),
        )
        block[rows[among] - first] = full[among]
        yield block.view(-1)[start - first * width :][:size]


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """Dense, and contiguous too."""
    return dense(tensor).contiguous()


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Half precision as fp32, which is exact: some frameworks do that to outputs and some do not."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, strided and outside autograd. Of a sharded tensor, this rank's."""
    if is_plain(tensor):
        return tensor.detach()
    if type(tensor) not in _ORDINARY:
        tensor = local(tensor)
    if type(tensor) not in _ORDINARY:
        wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if wrapper or torch.nn.parameter.is_lazy(tensor):
            raise Unreadable(type(tensor).__name__)
        # A subclass that holds its own values, such as a torchvision image, would run its code on our operations.
        tensor = tensor.as_subclass(torch.Tensor)
    if is_transformed(tensor):
        return dense(_unwrapped(tensor))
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
    return tensor


def memory_of(tensor: torch.Tensor) -> memoryview:
    """Valid only while `tensor`, a plain CPU tensor, is alive."""
    size = tensor.nbytes
    return memoryview(_ANY_SIZE.from_address(tensor.data_ptr()) if size else b"")[:size].cast("B")


def copied_together(tensors: Sequence[torch.Tensor]) -> Iterator[memoryview]:
    """Each tensor's bytes, through one copy to the host for every 16 MB: each copy makes a GPU wait."""
    start = 0
    while start < len(tensors):
        parts: list[torch.Tensor] = []
        size = 0
        while start < len(tensors):
            if parts and (size + tensors[start].nbytes > _COPY_BYTES or tensors[start].device != parts[0].device):
                break
            # as_strided, since a single element may keep a stride that `view` refuses for another type.
            parts.append(tensors[start].detach().as_strided([tensors[start].numel()], [1]).view(torch.uint8))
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


def _contiguous_on_the_host(tensor: torch.Tensor) -> torch.Tensor:
    """A model in channels_last would otherwise be held twice on its device."""
    tensor = dense(tensor)
    return tensor if tensor.is_contiguous() else tensor.cpu().contiguous()


def digests(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Sensitive to every bit, to order, and to dtype and shape."""
    tensors = [tensor if is_plain(tensor) else _contiguous_on_the_host(tensor) for tensor in tensors]
    return list(map(with_layout, tensors, map(xxh3_64_intdigest, memories(tensors))))


def layout_digest(dtype: torch.dtype, shape: tuple[int, ...], content: int) -> int:
    return xxh3_64_intdigest(_layout(dtype, shape).encode(), content)


def with_layout(tensor: torch.Tensor, content: int) -> int:
    return layout_digest(tensor.dtype, tensor.shape, content)


def content_digest(tensor: torch.Tensor) -> int:
    """Of a plain tensor's bytes, in whatever shape."""
    return next(map(xxh3_64_intdigest, memories([tensor])))


def count_rows(tensor: torch.Tensor) -> int:
    """How many examples it is taken to hold."""
    return len(tensor) if tensor.dim() and 0 < len(tensor) <= _MAX_ROWS else 1


def _unpadded(memory: bytes | memoryview, step: int) -> list[int]:
    return [xxh3_64_intdigest(row.rstrip(b"\0")) for (row,) in struct.iter_unpack(f"{step}s", memory)]


_remembered = functools.lru_cache(maxsize=16)(_unpadded)
"""A batch's fields come again as a model's inputs."""


def row_digests(tensor: torch.Tensor) -> list[int]:
    """One digest for each example of a plain tensor. Integer rows lose their trailing zeros, which are padding."""
    tensor = tensor if tensor.is_cpu else tensor.cpu()
    memory, shape = memory_of(tensor), tensor.shape
    if not shape or not len(memory) or shape[0] > _MAX_ROWS:
        return [xxh3_64_intdigest(memory)]
    step = len(memory) // shape[0]
    if tensor.is_floating_point():
        return [xxh3_64_intdigest(memory[start : start + step]) for start in range(0, len(memory), step)]
    return list(_remembered(bytes(memory), step)) if len(memory) <= _REMEMBERED_BYTES else _unpadded(memory, step)


def evenly_spaced(tensor: torch.Tensor, most: int) -> torch.Tensor:
    """A copy on the host: of all of it, or flat and evenly spaced. The step is odd, or it might keep to one column."""
    values = plain(tensor)
    return (values if values.numel() <= most else values.view(-1)[:: -(-values.numel() // most) | 1]).cpu().clone()


def sampled(tensors: Sequence[torch.Tensor]) -> str | None:
    """A digest of the first elements of each tensor, in any order: a cheap sign that they were changed as a whole."""
    try:
        found = [t if is_plain(t) else plain(t) for t in tensors if t.layout is torch.strided]
    except Unreadable:
        return None
    heads: Iterable[memoryview]
    if all(tensor.is_cpu for tensor in found):
        heads = (memory_of(tensor)[: PROBE_ELEMENTS * tensor.element_size()] for tensor in found)
    else:
        heads = copied_together([tensor.detach().view(-1)[:PROBE_ELEMENTS] for tensor in found])
    return hexed(sum(map(xxh3_64_intdigest, heads)))
