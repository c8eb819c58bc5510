"""Puts another run's examples in a loader's batch, after checking what this run's own code makes of them.

Replay takes whole batches. Equivalence reshards them, since the other run may have held them in another size.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ...trace.format import Record
from ..digest.fields import leaves, readable, with_leaves
from ..digest.tensors import digests, layout
from ..observe.loaders import LoaderPass
from ..observe.randomness import Streams, restore_streams, scramble_streams
from .distributions import Likeness, describe_values, same_treatment

Fields = dict[str, torch.Tensor]
DRAWS = 16
Box = tuple[slice, ...]


class TapedRows(NamedTuple):
    """Some of the examples in one taped batch."""

    fields: Fields
    start: int
    stop: int
    of: int

    def rows(self, name: str) -> torch.Tensor | None:
        """None for a field that has no row, or run of rows, for each example."""
        tensor = self.fields.get(name)
        if tensor is None or (self.start, self.stop) == (0, self.of):
            return tensor
        if not tensor.dim() or len(tensor) % self.of:
            return None
        each = len(tensor) // self.of
        return tensor[self.start * each : self.stop * each]


def joined(shares: list[TapedRows], name: str) -> torch.Tensor | None:
    """None too where the batches are padded to other widths."""
    parts = [rows for share in shares if (rows := share.rows(name)) is not None]
    if len(parts) == len(shares) == 1:
        return parts[0]
    alike = len(parts) == len(shares) and len({part.shape[1:] for part in parts}) == 1 and parts[0].dim()
    return torch.cat(parts) if alike else None


def remake(iterator: Any, indices: list[int] | None, seed: int | None = None) -> Any:
    """The batch that this loader would make of these examples, or None if it cannot be asked."""
    dataset, streams = iterator._dataset, Streams()
    if indices is None or not iterator._auto_collation:
        return None
    try:
        if seed is not None:
            scramble_streams(seed)
        many = getattr(dataset, "__getitems__", None)
        return iterator._collate_fn(many(indices) if many else [dataset[index] for index in indices])
    except Exception:  # The index is not in this data set, or the data set works only inside a worker.
        return None
    finally:
        restore_streams(streams.states)


def draws_of(iterator: Any, indices: list[int] | None, count: int) -> list[dict[str, torch.Tensor]]:
    return [dict(readable(leaves(remake(iterator, indices, seed)))) for seed in range(count)]


def random_fields(source: LoaderPass, iterator: Any, indices: list[int] | None) -> list[str]:
    """The fields that come out differently each time for the same examples, as with augmentation or masking."""
    if source.random is None:
        draws = draws_of(iterator, indices, DRAWS // 2)
        source.random = [name for name in draws[0] if len(set(digests([d[name] for d in draws if name in d]))) > 1]
    return source.random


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
            return _row(name, a, b)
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


def _row_by_row(shares: list[TapedRows], name: str, mine: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each share's rows beside the same rows of `mine`. Empty if the field has no row for each example."""
    parts = [rows for share in shares if (rows := share.rows(name)) is not None and rows.dim()]
    if len(parts) < len(shares) or not mine.dim() or sum(map(len, parts)) != len(mine):
        return []
    return list(zip(parts, mine.split([len(part) for part in parts])))


def _overlaid(shares: list[TapedRows], name: str, mine: torch.Tensor, from_end: bool) -> torch.Tensor | None:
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
    return [f"field {name}", *(f"{layout(tensor)}, {describe_values(tensor)}" for tensor in (theirs, mine))]


class Resharder:
    def __init__(self, by_index: bool, copies: bool) -> None:
        """With `copies`, the run is its own reference, and is given every field as it was."""
        self._by_index, self._copies, self._likeness = by_index, copies, Likeness()

    def reshard(
        self, iterator: Any, value: Any, taped: list[tuple[Record, int, int, int]], random: list[str], first: bool
    ) -> tuple[Any, list[int] | None, Record]:
        """The batch to hand out, its indices, and what was noticed. `first` is as for `substitute`."""
        shares = [TapedRows(batch["fields"], *rows) for batch, *rows in taped]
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

    def _copied(
        self, shares: list[TapedRows], mine: Fields, pairs: dict[str, str], remade: bool
    ) -> tuple[Fields, Record]:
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
        shares: list[TapedRows],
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
