"""Makes a batch of another run's examples, which that run may have held in batches of another size."""

from __future__ import annotations

from typing import Any

import torch

from ...trace.format import Record
from ..digest.digests import layout
from ..digest.fields import leaves, readable, with_leaves
from .luck import describe, same_treatment
from .rows import Fields, Likeness, Share, joined
from .substitution import DRAWS, draws_of, equal, fitted, pair_fields, remake

Box = tuple[slice, ...]


def _common(tensor: torch.Tensor, other: torch.Tensor, from_end: bool) -> Box:
    """Where two paddings of the same rows overlap, in the first."""
    sizes = zip(tensor.shape, other.shape)
    return tuple(
        slice(mine - min(mine, theirs), None) if from_end else slice(min(mine, theirs)) for mine, theirs in sizes
    )


def _only_padding_beyond(tensor: torch.Tensor, box: Box) -> bool:
    beyond = torch.ones_like(tensor, dtype=torch.bool)
    beyond[box] = False
    return len(tensor[beyond].unique()) <= 1


def _same_but_padding(theirs: torch.Tensor, mine: torch.Tensor, from_end: bool) -> bool:
    if theirs.numel() == mine.numel() or theirs.dim() != mine.dim():
        return equal(theirs, mine)
    outer, inner = _common(theirs, mine, from_end), _common(mine, theirs, from_end)
    padded = _only_padding_beyond(theirs, outer) and _only_padding_beyond(mine, inner)
    return equal(theirs[outer], mine[inner]) and padded


def _row_by_row(shares: list[Share], name: str, mine: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each share's rows beside the same rows of `mine`. Empty if the field has no row for each example."""
    parts = [rows for share in shares if (rows := share.rows(name)) is not None and rows.dim()]
    if len(parts) < len(shares) or not mine.dim() or sum(map(len, parts)) != len(mine):
        return []
    return list(zip(parts, mine.split([len(part) for part in parts])))


def _overlaid(shares: list[Share], name: str, mine: torch.Tensor, from_end: bool) -> torch.Tensor | None:
    """Their values, in my padding."""
    whole = joined(shares, name)
    if whole is not None and (whole.numel() == mine.numel() or whole.is_floating_point()):
        return fitted(whole, mine)
    result = mine.clone()
    parts = _row_by_row(shares, name, result)
    if not parts or any(theirs.dim() != own.dim() for theirs, own in parts):
        return None
    for theirs, own in parts:
        own[_common(own, theirs, from_end)] = theirs[_common(theirs, own, from_end)]
    return result


def _row(name: str, theirs: torch.Tensor, mine: torch.Tensor) -> list[str]:
    return [f"field {name}", *(f"{layout(tensor)}, {describe(tensor)}" for tensor in (theirs, mine))]


class Dealer:
    def __init__(self, by_index: bool, copies: bool) -> None:
        """With `copies`, the run is its own reference, and is given every field as it was."""
        self._by_index, self._copies, self._likeness = by_index, copies, Likeness()

    def deal(
        self, iterator: Any, value: Any, taped: list[tuple[Record, int, int, int]], random: list[str], first: bool
    ) -> tuple[Any, list[int] | None, Record]:
        """The batch to hand out, its indices, and what was noticed. `first` is as for `substitute`."""
        shares = [Share(batch["fields"], *rows) for batch, *rows in taped]
        indices = None
        if self._by_index and all(batch["indices"] for batch, *_ in taped):
            indices = [index for batch, start, stop, _ in taped for index in batch["indices"][start:stop]]
        remade = remake(iterator, indices)
        base = value if remade is None else remade
        mine = dict(readable(leaves(base)))
        theirs = {
            name: rows if (rows := joined(shares, name)) is not None else t for name, t in shares[0].fields.items()
        }
        pairs = pair_fields(theirs, mine)
        if remade is None or self._copies:
            new, noticed = self._copied(shares, mine, pairs, remade is not None)
        else:
            draws = draws_of(iterator, indices, DRAWS) if random and first else []
            new, noticed = self._remade(shares, mine, pairs, (taped[0][0]["random"], random), draws)
        return (value, None, noticed) if "unmatched" in noticed else (with_leaves(base, new), indices, noticed)

    def _copied(self, shares: list[Share], mine: Fields, pairs: dict[str, str], remade: bool) -> tuple[Fields, Record]:
        new, noticed = {}, {"replayed": "copied"} if mine or remade else {"unmatched": "its batches have no tensors"}
        for name, own in mine.items():
            rows = joined(shares, pairs[name]) if name in pairs else None
            if rows is None:
                return {}, {
                    "unmatched": f"its data set cannot be asked by index, and its field {name} ({layout(own)}) cannot "
                    "be cut from the other run's batches. Try the run with the larger batches first"
                }
            new[name] = fitted(rows, own)
            if rows.shape == own.shape and not self._copies and (unlike := self._likeness.unlike(name, rows, own)):
                noticed["prepared"] = unlike  # type: ignore[assignment]
        return new, noticed

    def _remade(
        self,
        shares: list[Share],
        mine: Fields,
        pairs: dict[str, str],
        random: tuple[list[str], list[str]],
        draws: list[Fields],
    ) -> tuple[Fields, Record]:
        """The script's own batch of those examples, but for the fields that come out differently each time."""
        noticed: Record = {"replayed": "remade"}
        drawn = [name for name, other in pairs.items() if other in random[0] or name in random[1]]
        fixed = [
            (name, *both)
            for name in pairs
            if name not in drawn
            for both in _row_by_row(shares, pairs[name], mine[name])
        ]
        unlike = {
            end: next((p for p in fixed if not _same_but_padding(p[1], p[2].cpu(), end)), None) for end in (False, True)
        }
        from_end = unlike[False] is not None and unlike[True] is None
        if found := unlike[from_end]:
            noticed["prepared"] = _row(*found)
        new = {}
        for name in drawn:
            flags, rows = (
                (pairs[name] in random[0], name in random[1]),
                _overlaid(shares, pairs[name], mine[name], from_end),
            )
            if rows is None:
                return {}, {"unmatched": f"its field {name} is random, and has no row for each example"}
            new[name], noticed["augmented"] = rows, True
            if flags[0] != flags[1]:
                noticed["prepared"] = [f"field {name}", *("random" if flag else "the same each time" for flag in flags)]
            elif draws and not same_treatment(rows, [draw[name] for draw in draws]):
                noticed["prepared"] = _row(name, rows, mine[name])
        return new, noticed
