"""Each tensor's digest and sketch, by the scheme that this process records in.

`xxh3` reads each tensor's bytes on the host. `folded` reduces tensors where they live, to 24 bytes for every 4,096
elements: each row's 32-bit words are widened to 64 bits, multiplied by odd pseudo-random weights, and summed, and the
host hashes a tensor's sums in order. Any change of one word shows for certain; others cancel about once in 2^32.
"""

from __future__ import annotations

import functools
from array import array
from collections.abc import Iterator, Sequence
from typing import Callable

import torch
from xxhash import xxh3_64, xxh3_64_intdigest

from ...trace.format import PROJECTIONS, Summary, combine, hexed
from .sketches import SUMS, WIDTH, as_floats, fixed_weights, product, projections_for
from .tensors import (
    PROBE_ELEMENTS,
    Later,
    Unreadable,
    count_rows,
    dense,
    digests,
    has_sparse_rows,
    is_plain,
    layout_digest,
    memories,
    memory_of,
    now,
    pieces,
    plain,
    row_digests,
    sampled,
    widened,
    with_layout,
)
from .transfers import later

_PIECE = 128 * WIDTH
"""Fits the processor's cache, so that memory is read once for the digest and the sketch."""
_NARROW, _BYTES_AT_ONCE = 256, 1 << 20
ROWS_AT_ONCE = 512
"""In float32 they take 8 MB, and their temporaries a few times that."""
_CPU = torch.device("cpu")
_Part = tuple[int, torch.Tensor]
Change = Callable[[torch.Tensor], torch.Tensor]
"""Made to each value before it is read. It must leave 0 as it is."""


def unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


# The scheme `xxh3`


def _large(tensor: torch.Tensor, digest: bool) -> Summary:
    summed, state, squares, row = torch.zeros(WIDTH, dtype=SUMS.dtype, device=tensor.device), xxh3_64(), 0.0, 0
    weights = fixed_weights(tensor.numel() * (1 + tensor.is_complex()) // WIDTH, 1, tensor.device)
    for piece in pieces(tensor, _PIECE):
        for memory in memories([piece] if digest else []):
            state.update(memory)
        flat = as_floats(piece).ravel()
        rows, rest = divmod(flat.numel(), WIDTH)
        if rows:
            summed += product(flat.as_strided([WIDTH, rows], [1, WIDTH]), weights[row : row + rows])
        if rest:
            summed[:rest] += flat[-rest:]
        squares, row = squares + flat.dot(flat).item(), row + rows
    sketch = array("f", [squares**0.5, *product(summed, projections_for(WIDTH, summed.device)).tolist()])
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


def hashed(tensors: Sequence[torch.Tensor], digest: bool) -> list[Summary]:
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


# The scheme `folded`


@functools.lru_cache(maxsize=64)
def _word_weights(count: int, device: torch.device) -> torch.Tensor:
    return torch.tensor([(combine(place) | 1) - (1 << 63) for place in range(count)], dtype=torch.int64, device=device)


def _rows(count: int) -> int:
    return max(1, -(-count // WIDTH))


def _batches(tensors: Sequence[torch.Tensor]) -> Iterator[list[_Part]]:
    """Pieces of one device and type, each with its tensor's place."""
    kinds: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for place, tensor in enumerate(tensors):
        kinds.setdefault((tensor.device, tensor.dtype), []).append(place)
    for places in kinds.values():
        batch: list[_Part] = []
        rows = 0
        parts = ((each, piece) for each in places for piece in pieces(tensors[each], ROWS_AT_ONCE * WIDTH))
        for place, piece in parts:
            piece = torch.view_as_real(piece).view(-1) if piece.is_complex() else piece
            if batch and rows + _rows(len(piece)) > ROWS_AT_ONCE:
                yield batch
                batch, rows = [], 0
            batch.append((place, piece))
            rows += _rows(len(piece))
        yield batch


def _reduced(batch: list[_Part], digest: bool, sketch: bool, change: Change) -> tuple[Later[torch.Tensor] | None, ...]:
    zeros = batch[0][1].new_zeros(WIDTH)
    padded = (each for _, piece in batch for each in (piece, zeros[: _rows(len(piece)) * WIDTH - len(piece)]))
    rows, sums, measures = change(torch.cat(list(padded))).view(-1, WIDTH), None, None
    if digest:
        words = rows.view(torch.int32)
        sums = later((words * _word_weights(words.shape[1], rows.device)).sum(1), unchanged)
    if sketch:
        values = as_floats(rows)
        squares = torch.linalg.vector_norm(values, dim=1, keepdim=True).square_()
        measures = later(torch.cat([squares, product(values, projections_for(WIDTH, rows.device))], 1), unchanged)
    return sums, measures


def _sketch(measures: torch.Tensor, whole_rows: int) -> list[float]:
    if len(measures) == 1 and not whole_rows:
        squares, *rest = measures[0].float().tolist()
        return [squares**0.5, *rest]
    weights = fixed_weights(whole_rows, 1, _CPU)[:, None]
    projected = (measures[:whole_rows, 1:] * weights).sum(0) + measures[whole_rows:, 1:].sum(0)
    return [measures[:, 0].sum().sqrt().float().item(), *projected.float().tolist()]


def folded(
    tensors: Sequence[torch.Tensor],
    digest: bool = True,
    sketch: bool = True,
    change: Change = unchanged,
    flat: bool = False,
) -> Later[list[Summary]]:
    """The tensors are read now, and may change or be freed before the result is asked for. `flat` ignores shapes."""
    kinds = {each.dtype: each.device for each in tensors}
    dtypes = {dtype: change(torch.empty(0, dtype=dtype, device=device)).dtype for dtype, device in kinds.items()}
    layouts = (layout_digest(dtypes[t.dtype], (t.numel(),) if flat else t.shape, 0) for t in tensors)
    facts = [(layout, t.numel() * (1 + t.is_complex()) // WIDTH) for layout, t in zip(layouts, tensors)]
    batches = [
        ([(place, _rows(len(piece))) for place, piece in batch], _reduced(batch, digest, sketch, change))
        for batch in _batches(tensors)
    ]

    def by_tensor(which: int) -> list[torch.Tensor]:
        found: list[list[torch.Tensor]] = [[] for _ in facts]
        for parts, results in batches:
            if result := results[which]:
                for (place, _), rows in zip(parts, result().split([rows for _, rows in parts])):
                    found[place].append(rows)
        return [torch.cat(each) if len(each) > 1 else each[0] for each in found]

    def finished() -> list[Summary]:
        found, sketches = [0] * len(facts), [[0.0] * (1 + PROJECTIONS)] * len(facts)
        if digest:
            found = [xxh3_64_intdigest(memory_of(sums), layout) for sums, (layout, _) in zip(by_tensor(0), facts)]
        if sketch:
            sketches = [_sketch(measures, whole) for measures, (_, whole) in zip(by_tensor(1), facts)]
        return list(zip(found, sketches))

    return finished


# Either


class Scheme:
    name = "xxh3"

    @property
    def folds(self) -> bool:
        return self.name == "folded"


SCHEME = Scheme()


def _readable(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    read = dense if SCHEME.folds else plain
    return [tensor if is_plain(tensor) or has_sparse_rows(tensor) else read(tensor) for tensor in tensors]


def summarise_later(
    tensors: Sequence[torch.Tensor], digest: bool = True, change: Change = unchanged
) -> Later[list[Summary]]:
    tensors = _readable(tensors)
    # A hook may run inside the script's autocast, which would round our products to half precision.
    with torch._C._DisableAutocast():
        if SCHEME.folds:
            return folded(tensors, digest, change=change)
        if change is unchanged:
            return now(hashed(tensors, digest))
        return now([hashed([change(tensor)], digest)[0] for tensor in tensors])


def summarise(tensors: Sequence[torch.Tensor], digest: bool = True) -> list[Summary]:
    return summarise_later(tensors, digest)()


def digests_later(tensors: Sequence[torch.Tensor]) -> Later[list[int]]:
    """Those that `summarise` gives."""
    if not SCHEME.folds:
        return now(digests(tensors))
    found = folded(_readable(tensors), sketch=False)
    return lambda: [digest for digest, _ in found()]


def probe(tensors: Sequence[torch.Tensor]) -> Later[str | None]:
    """Of the first elements of each tensor, in any order."""
    if not SCHEME.folds:
        return now(sampled(tensors))
    try:
        found = digests_later([next(pieces(t, PROBE_ELEMENTS)) for t in tensors if t.layout is torch.strided])
    except Unreadable:
        return now(None)
    return lambda: hexed(sum(found()))


def stays(tensor: torch.Tensor) -> bool:
    """Whether a dense output is too wide to bring to the host, as a language model's logits are."""
    return SCHEME.folds and tensor.is_floating_point() and tensor.numel() >= PROBE_ELEMENTS * count_rows(tensor)


def output_rows(tensor: torch.Tensor, change: Change = widened) -> Later[list[int]]:
    if not stays(tensor):
        return later(tensor, lambda values: row_digests(change(values)))
    rows = list(tensor.unbind()) if count_rows(tensor) > 1 else [tensor]
    found = folded(rows, sketch=False, change=change, flat=True)
    return lambda: [digest for digest, _ in found()]
