"""Summaries by the scheme `xxh3`, which reads each tensor's bytes on the host."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from xxhash import xxh3_64, xxh3_64_intdigest

from ...trace.format import Summary
from .digests import memories, memory_of, pieces, with_layout
from .sketches import WIDTH, as_floats, fixed_weights, product, projections_for

_PIECE = 128 * WIDTH
"""Fits the processor's cache, so that memory is read once for the digest and the sketch."""
_NARROW, _BYTES_AT_ONCE = 256, 1 << 20


def _large(tensor: torch.Tensor, digest: bool) -> Summary:
    folded, state, squares, row = torch.zeros(WIDTH, dtype=torch.float32, device=tensor.device), xxh3_64(), 0.0, 0
    weights = fixed_weights(tensor.numel() * (1 + tensor.is_complex()) // WIDTH, 1, tensor.device)
    for piece in pieces(tensor, _PIECE):
        for memory in memories([piece] if digest else []):
            state.update(memory)
        flat = as_floats(piece).view(-1)
        rows, rest = divmod(len(flat), WIDTH)
        if rows:
            folded += product(flat[: rows * WIDTH].view(rows, WIDTH).t(), weights[row : row + rows])
        if rest:
            folded[:rest] += flat[-rest:]
        squares, row = squares + flat.dot(flat).item(), row + rows
    sketch = torch.cat(
        [folded.new_tensor([squares]).sqrt(), product(folded[None], projections_for(WIDTH, folded.device))[0]]
    )
    return with_layout(tensor, state.intdigest()) if digest else 0, sketch.tolist()


def _small(tensors: list[torch.Tensor], width: int, digest: bool) -> list[Summary]:
    """Float32 tensors on the CPU, as the rows of one matrix."""
    size, found = 4 * width, []
    joined = bytearray(size * len(tensors))
    for start, tensor in zip(range(0, len(joined), size), tensors):
        memory = memory_of(tensor)
        joined[start : start + len(memory)] = memory
        found.append(with_layout(tensor, xxh3_64_intdigest(memory)) if digest else 0)
    rows = torch.frombuffer(joined, dtype=torch.float32).view(-1, width)
    norms, projected = torch.linalg.vector_norm(rows, dim=1), product(rows, projections_for(width, rows.device))
    return [(each, [norm, *rest]) for each, norm, rest in zip(found, norms.tolist(), projected.tolist())]


def summarise(tensors: Sequence[torch.Tensor], digest: bool) -> list[Summary]:
    result: dict[int, Summary] = {}
    small: dict[int, list[int]] = {}
    for place, tensor in enumerate(tensors):
        count = tensor.numel()
        if count < WIDTH and tensor.dtype is torch.float32 and tensor.is_cpu and not tensor.is_sparse:
            small.setdefault(_NARROW if count <= _NARROW else WIDTH, []).append(place)
        else:
            result[place] = _large(tensor, digest)
    for width, places in small.items():
        step = _BYTES_AT_ONCE // (4 * width)
        for some in (places[start : start + step] for start in range(0, len(places), step)):
            result.update(zip(some, _small([tensors[place] for place in some], width, digest)))
    return [result[place] for place in range(len(tensors))]
