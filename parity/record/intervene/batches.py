"""Puts another run's examples in a loader's batch, after checking what this run's own code makes of them.

Replay takes whole batches. Equivalence reshards them, since the other run may have held them in another size.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ...trace.format import Record
from ...trace.plan import RankPlan
from ..digest.fields import leaves, with_leaves
from ..digest.tensors import layout
from .distributions import describe_values
from .likeness import Likeness
from .preparation import Checked, Fields, Preparation, fields_of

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


def concatenated(shares: list[TapedRows], name: str) -> torch.Tensor | None:
    """None too where the batches are padded to other widths."""
    parts = [rows for share in shares if (rows := share.rows(name)) is not None]
    if len(parts) == len(shares) == 1:
        return parts[0]
    alike = len(parts) == len(shares) and len({part.shape[1:] for part in parts}) == 1 and parts[0].dim()
    return torch.cat(parts) if alike else None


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
    whole = concatenated(shares, name)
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


def _noted(checked: Checked, noticed: Record) -> Record:
    """`proven` is for the caller to take out, and the rest goes into the trace."""
    proven = checked.proven and noticed.get("proven", True)
    return ({"prepared": checked.row} if checked.row else {}) | noticed | {"proven": proven}


class BatchGiver:
    """Each method returns the batch to hand out, in this script's own structure, and what was noticed on the way."""

    def __init__(self, plan: RankPlan, likeness: Likeness, checks: bool) -> None:
        """Without `checks`, random fields are not judged: an earlier run on the same examples has done that."""
        self._plan, self._likeness, self._checks = plan, likeness, checks and not plan.copies

    def _judge_copied(self, given: Fields, mine: Fields, update: int, by_moments: bool) -> Record:
        """For a data set that cannot be asked for the other run's examples, and so is known only by its own."""
        if not self._checks:
            return {}
        alike = {name: own for name, own in mine.items() if name in given and given[name].shape == own.shape}
        self._likeness.add(update, given, alike, {})
        rows = [row for name in alike if by_moments and (row := self._likeness.unlike(name, given[name], mine[name]))]
        return {"prepared": rows[0]} if rows else {}

    def substitute(self, preparation: Preparation, value: Any, taped: Record, update: int) -> tuple[Any, Record]:
        """One taped batch, whole."""
        remade, theirs = preparation.remake(taped["indices"], taped["seed"]), taped["fields"]
        base = value if remade is None else remade
        mine = dict(leaves(base))
        pairs = pair_fields(theirs, mine)
        if remade is None and (len(pairs) < len(mine) or not mine):
            lacking = [f"{name} ({layout(mine[name])})" for name in mine if name not in pairs] or ["no tensors"]
            return value, {"unmatched": f"its batches have {', '.join(lacking)}, unlike the other run's"}
        new = {name: fitted(theirs[other], mine[name]) for name, other in pairs.items()}
        if remade is None:
            noticed = self._judge_copied(new, fields_of(base), update, self._plan.random_stream)
            return with_leaves(base, new), {"replayed": "copied"} | noticed
        unequal = [
            n for n, other in pairs.items() if other not in taped["random"] and not equal(theirs[other], mine[n])
        ]
        if {*unequal} - preparation.random:
            preparation.reconsider(taped["indices"], fields_of(remade))
        noticed = _noted(preparation.check(taped, fields_of(remade), pairs), {})
        if fixed := [name for name in unequal if name not in preparation.random]:
            noticed["prepared"] = _row(fixed[0], theirs[pairs[fixed[0]]], mine[fixed[0]])
        augmented = bool(preparation.random or taped["random"])
        return with_leaves(base, new), {"replayed": "remade", "augmented": augmented} | noticed

    def reshard(
        self, preparation: Preparation, value: Any, taped: list[tuple[Record, int, int, int]], update: int
    ) -> tuple[Any, list[int] | None, Record]:
        """Some examples of each of several taped batches. Also returns their indices."""
        shares = [TapedRows(batch["fields"], *rows) for batch, *rows in taped]
        indices = None
        if self._plan.by_index and all(batch["indices"] for batch, *_ in taped):
            indices = [index for batch, start, stop, _ in taped for index in batch["indices"][start:stop]]
        remade = preparation.remake(indices)
        base = value if remade is None else remade
        mine = fields_of(base)
        whole = {name: concatenated(shares, name) for name in shares[0].fields}
        pairs = pair_fields({name: shares[0].fields[name] if t is None else t for name, t in whole.items()}, mine)
        if remade is None or self._plan.copies:
            new, noticed = _copied(whole, mine, pairs, remade is not None)
            noticed = noticed | self._judge_copied(new, mine, update, by_moments=True)
        else:
            taped_random = {name for name, other in pairs.items() if any(other in b["random"] for b, *_ in taped)}
            new, noticed, from_end = _remade(shares, mine, pairs, taped_random | preparation.random)
            if "prepared" in noticed and preparation.reconsider(indices, mine):
                new, noticed, from_end = _remade(shares, mine, pairs, taped_random | preparation.random)
            # Each taped batch is judged whole, by the rank that gets its first example.
            for batch in (batch for batch, start, *_ in taped if new and self._checks and not start):
                again = fields_of(preparation.remake(batch["indices"], batch["seed"]))
                noticed = _noted(preparation.check(batch, again, pairs, from_end), noticed)
        return (value, None, noticed) if "unmatched" in noticed else (with_leaves(base, new), indices, noticed)


def _copied(
    theirs: dict[str, torch.Tensor | None], mine: Fields, pairs: dict[str, str], remade: bool
) -> tuple[Fields, Record]:
    new = {}
    for name, own in mine.items():
        if (rows := theirs[pairs[name]] if name in pairs else None) is None:
            return {}, {
                "unmatched": f"its data set cannot be asked by index, and its field {name} ({layout(own)}) cannot "
                "be cut from the other run's batches. Try the run with the larger batches first"
            }
        new[name] = fitted(rows, own)
    return new, {"replayed": "copied"} if mine or remade else {"unmatched": "its batches have no tensors"}


def _remade(
    shares: list[TapedRows], mine: Fields, pairs: dict[str, str], random: set[str]
) -> tuple[Fields, Record, bool]:
    """The script's own batch of those examples, but for the `random` fields. Also whether it pads at the start."""
    noticed: Record = {"replayed": "remade"}
    fixed = [
        (name, *both) for name in pairs if name not in random for both in _row_by_row(shares, pairs[name], mine[name])
    ]
    unlike = {
        end: next((p for p in fixed if not _same_but_padding(p[1], p[2].cpu(), end)), None) for end in (False, True)
    }
    from_end = unlike[False] is not None and unlike[True] is None
    if found := unlike[from_end]:
        noticed["prepared"] = _row(*found)
    new = {}
    for name in (name for name in pairs if name in random):
        if (rows := _overlaid(shares, pairs[name], mine[name], from_end)) is None:
            return {}, {"unmatched": f"its field {name} is random, and has no row for each example"}, from_end
        new[name], noticed["augmented"] = rows, True
    return new, noticed, from_end
