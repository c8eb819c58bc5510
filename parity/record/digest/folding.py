"""Summaries by the scheme `folded`, which reduces tensors where they live, to 24 bytes for every 4,096 elements.

Each row's 32-bit words are widened to 64 bits, multiplied by odd pseudo-random weights, and summed. The host hashes a
tensor's sums in order. Any change of one word shows for certain; others cancel about once in 2^32 at worst.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import torch
from xxhash import xxh3_64_intdigest

from ...trace.format import PROJECTIONS, Summary, combine
from .digests import memory_of, pieces, with_layout
from .sketches import WIDTH, as_floats, fixed_weights, product, projections_for
from .transfers import Later, later

ROWS_AT_ONCE = 2048
"""In float32 they take 32 MB, and twice that when widened."""
_CPU = torch.device("cpu")
_Part = tuple[int, torch.Tensor]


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


def _reduced(batch: list[_Part], digest: bool, sketch: bool) -> tuple[Later[torch.Tensor] | None, ...]:
    zeros = batch[0][1].new_zeros(WIDTH)
    padded = (each for _, piece in batch for each in (piece, zeros[: _rows(len(piece)) * WIDTH - len(piece)]))
    rows, sums, measures = torch.cat(list(padded)).view(-1, WIDTH), None, None
    if digest:
        words = rows.view(torch.int32)
        sums = later((words * _word_weights(words.shape[1], rows.device)).sum(1))
    if sketch:
        values = as_floats(rows)
        squares = torch.linalg.vector_norm(values, dim=1, keepdim=True).square_()
        measures = later(torch.cat([squares, product(values, projections_for(WIDTH, rows.device))], 1))
    return sums, measures


def _sketch(measures: torch.Tensor, whole_rows: int) -> list[float]:
    if len(measures) == 1 and not whole_rows:
        squares, *rest = measures[0].tolist()
        return [squares**0.5, *rest]
    weights = fixed_weights(whole_rows, 1, _CPU)[:, None]
    projected = (measures[:whole_rows, 1:] * weights).sum(0) + measures[whole_rows:, 1:].sum(0)
    return [measures[:, 0].sum().sqrt().item(), *projected.tolist()]


def summarise(tensors: Sequence[torch.Tensor], digest: bool = True, sketch: bool = True) -> Later[list[Summary]]:
    """The tensors are read now, and may change or be freed before the result is asked for."""
    facts = [(with_layout(each, 0), each.numel() * (1 + each.is_complex()) // WIDTH) for each in tensors]
    batches = [
        ([(place, _rows(len(piece))) for place, piece in batch], _reduced(batch, digest, sketch))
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
