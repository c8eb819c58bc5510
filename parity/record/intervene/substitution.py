"""Puts another run's batch in place of this run's, after checking what this one makes of the same examples."""

from __future__ import annotations

from typing import Any

import torch

from ...trace.format import Record
from ..digest.digests import digests, layout
from ..digest.fields import leaves, readable, with_leaves
from ..observe import randomness
from .luck import describe, same_treatment

DRAWS = 16


def remake(iterator: Any, indices: list[int] | None, seed: int | None = None) -> Any:
    """The batch that this loader would make of these examples, or None if it cannot be asked."""
    dataset, streams = iterator._dataset, randomness.Streams()
    if indices is None or not iterator._auto_collation:
        return None
    try:
        if seed is not None:
            randomness.scramble(seed)
        many = getattr(dataset, "__getitems__", None)
        return iterator._collate_fn(many(indices) if many else [dataset[index] for index in indices])
    except Exception:  # The index is not in this data set, or the data set works only inside a worker.
        return None
    finally:
        randomness.restore(streams.states)


def draws_of(iterator: Any, indices: list[int] | None, count: int) -> list[dict[str, torch.Tensor]]:
    return [dict(readable(leaves(remake(iterator, indices, seed)))) for seed in range(count)]


def random_fields(iterator: Any, indices: list[int] | None) -> list[str]:
    """The fields that come out differently each time for the same examples, as with augmentation or masking."""
    draws = draws_of(iterator, indices, DRAWS // 2)
    return [name for name in draws[0] if len(set(digests([draw[name] for draw in draws if name in draw]))) > 1]


def equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.numel() != b.numel() or a.shape[:1] != b.shape[:1] or a.is_floating_point() != b.is_floating_point():
        return False
    a, b = a.cpu().flatten().double(), b.cpu().flatten().double()
    return bool(((a == b) | (a.isnan() & b.isnan())).all())


def pair_fields(theirs: dict[str, torch.Tensor], mine: dict[str, torch.Tensor]) -> dict[str, str]:
    """Their name for each of my fields: by name, then by value, then by kind and order."""
    rules = (
        lambda a, b: a == b and not a.replace(".", "").isdigit(),
        lambda a, b: equal(theirs[a], mine[b]),
        lambda a, b: theirs[a].dtype == mine[b].dtype and theirs[a].shape[1:] == mine[b].shape[1:],
        lambda a, b: theirs[a].dtype == mine[b].dtype and theirs[a].dim() == mine[b].dim(),
        lambda a, b: theirs[a].is_floating_point() == mine[b].is_floating_point(),
    )
    pairs: dict[str, str] = {}
    for rule in rules:
        for name in [name for name in mine if name not in pairs]:
            other = next((other for other in theirs if other not in pairs.values() and rule(other, name)), None)
            if other is not None:
                pairs[name] = other
    return pairs


def fitted(theirs: torch.Tensor, mine: torch.Tensor) -> torch.Tensor:
    if theirs.dim() and mine.dim() and theirs.shape[1:].numel() == mine.shape[1:].numel():
        theirs = theirs.reshape(len(theirs), *mine.shape[1:])
    return theirs.to(mine.device, mine.dtype)


def _prepared_otherwise(
    iterator: Any, taped: Record, mine: dict[str, torch.Tensor], pairs: dict[str, str], random: list[str], first: bool
) -> list[str] | None:
    """The first field that this script would not have made so: its name, and a description of each side's."""
    draws = draws_of(iterator, taped["indices"], DRAWS) if random and first else []
    for name, other in pairs.items():
        a, b, flags = taped["fields"][other], mine[name], (other in taped["random"], name in random)
        if flags[0] != flags[1]:
            return [f"field {name}", *("random" if flag else "the same each time" for flag in flags)]
        alike = (not draws or same_treatment(a, [draw[name] for draw in draws])) if flags[0] else equal(a, b)
        if not alike:
            return [f"field {name}", *(f"{layout(tensor)}, {describe(tensor)}" for tensor in (a, b))]
    return None


def substitute(iterator: Any, value: Any, taped: Record, random: list[str], first: bool) -> tuple[Any, Record]:
    """The batch to hand out, in this script's own structure, and what was noticed on the way.

    Random fields take many draws to judge, so they are judged only in the `first` batch of a pass.
    """
    remade, theirs = remake(iterator, taped["indices"]), taped["fields"]
    base = value if remade is None else remade
    mine = dict(leaves(base))
    pairs = pair_fields(theirs, mine)
    if remade is None and (len(pairs) < len(mine) or not mine):
        lacking = [f"{name} ({layout(mine[name])})" for name in mine if name not in pairs] or ["no tensors"]
        return value, {"unmatched": f"its batches have {', '.join(lacking)}, unlike the other run's"}
    noticed: Record = {"replayed": "copied" if remade is None else "remade", "augmented": bool(random)}
    if remade is not None and (row := _prepared_otherwise(iterator, taped, mine, pairs, random, first)):
        noticed["prepared"] = row
    return with_leaves(base, {name: fitted(theirs[other], mine[name]) for name, other in pairs.items()}), noticed
