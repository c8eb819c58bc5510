"""Inline batches, which come from no DataLoader. They are swapped where they enter a model or a loss function."""

from __future__ import annotations

from typing import Any

import torch

from ...trace.format import Record
from ...trace.plan import Share
from ..digest.fields import argument_leaves, with_leaves
from ..digest.tensors import layout
from ..observe.randomness import Streams
from .batches import TapedRows, concatenated, equal, pair_fields
from .likeness import Likeness
from .preparation import Fields
from .tape import Tape


def data_among(args: Any, kwargs: dict[str, Any]) -> Fields:
    """Not what an earlier call has made, or a weight."""
    given = argument_leaves(args, kwargs)
    return {name: tensor for name, tensor in given if type(tensor) is torch.Tensor and not tensor.requires_grad}


def _are_places(target: torch.Tensor) -> bool:
    """Whether each row's class is its own place in the batch, as with in-batch negatives."""
    if target.dim() != 1 or len(target) < 2 or target.is_floating_point():
        return False
    first = int(target[0])
    return not first % len(target) and target.tolist() == list(range(first, first + len(target)))


def _shift(first: torch.Tensor, second: torch.Tensor) -> int | None:
    if first.dim() != 2 or first.numel() != second.numel() or first.shape[1] < 4 or len(first.unique()) < 3:
        return None
    first, second = first.cpu(), second.cpu().reshape(first.shape)
    width = first.shape[1]
    return next((by for by in range(3) if bool((first[:, by:] == second[:, : width - by]).all())), None)


def _other_shift(given: Fields, own: Fields) -> list[str] | None:
    """Where one field is another moved along, as a language model's labels are: whether both sides move it alike."""
    names = [name for name in given if not given[name].is_floating_point()]
    for name in names[1:]:
        shifts = [_shift(fields[names[0]], fields[name]) for fields in (given, own)]
        if None not in shifts and shifts[0] != shifts[1]:
            return [f"field {name}", *(f"field {names[0]}, shifted by {by}" for by in shifts)]
    return None


class InlineSwapper:
    """Works on one micro-batch at a time."""

    def __init__(self, tape: Tape, likeness: Likeness) -> None:
        self.tape, self._likeness = tape, likeness
        self.begin([])

    def begin(self, sources: list[Share]) -> None:
        self._taped: list[tuple[Record, Any]] = [
            (self.tape.get(f"inline{name}", rank), rows) for rank, name, *rows in sources
        ]
        self._counts = {"calls": 0, "targets": 0}
        self._given: Fields = {}
        self._own: Fields = {}
        self._targets: dict[str, bool] = {}
        """For each of the losses' targets: whether it may have been sampled from the model's output."""
        self._returned: Streams | None = None
        self.noticed: Record = {"changed": False, "labels": False} if sources else {}

    def _shares(self, kind: str) -> list[TapedRows]:
        place, self._counts[kind] = self._counts[kind], self._counts[kind] + 1
        if any(taped is None for taped, _ in self._taped):
            self.noticed["unmatched"] = "the tape filled up inside an update: raise --replay-size"
        elif all(place < len(taped[kind]) for taped, _ in self._taped):
            return [TapedRows(taped[kind][place], *rows) for taped, rows in self._taped]
        elif kind == "calls":
            self.noticed["unmatched"] = "the runs call their models another number of times for one backward pass"
        return []

    def _swapped(self, shares: list[TapedRows], own: Fields, label: str, needed: bool) -> Fields:
        """Fields are known by `label` and name. If they are `needed`, the largest must have a counterpart."""
        theirs = {name: rows for name in shares[0].fields if (rows := concatenated(shares, name)) is not None}
        pairs, new = pair_fields(theirs, own), {}
        largest = max(own, key=lambda name: own[name].numel())
        for name, mine in own.items():
            rows = theirs[pairs[name]] if name in pairs else None
            if rows is not None and rows.numel() == mine.numel() and mine.dim():
                given = rows.reshape(mine.shape).to(mine.device, mine.dtype)
                self._given[label + name], self._own[label + name] = given, mine
                new.update({} if equal(given.cpu(), mine) else {name: given})
                if unlike := self._likeness.unlike(label + name, given, mine):
                    self.noticed["prepared"] = unlike
            elif name == largest and needed:
                self.noticed["unmatched"] = f"a model is given {layout(mine)}, and the other run has nothing like it"
        self.noticed["changed"] |= bool(new)
        return new

    def arguments(self, args: Any, kwargs: dict[str, Any]) -> Any:
        shares, own = self._shares("calls") if self._taped else [], data_among(args, kwargs)
        label = f"call {self._counts['calls']} " if self._counts["calls"] > 1 else ""
        if not (shares and own and (new := self._swapped(shares, own, label, needed=True))):
            return None
        positional = tuple(with_leaves(value, new, str(place)) for place, value in enumerate(args))
        return positional, {key: with_leaves(value, new, key) for key, value in kwargs.items()}

    def target(self, output: torch.Tensor, own: torch.Tensor) -> torch.Tensor | None:
        if not (self._taped and (shares := self._shares("targets"))):
            return None
        taped = [target for share in shares for target in share.fields.values()]
        if all(map(_are_places, (own, *taped))):
            self.noticed["labels"] = True
            return None
        if output.dim() > own.dim() and not own.is_floating_point():
            classes = output.shape[1 if output.dim() > 1 else 0]
            if any(bool(((target >= classes) & (target != own.max().cpu())).any()) for target in taped):
                return None  # The loss would refuse them.
        label = f"loss {self._counts['targets']} "
        new = self._swapped(shares, {"target": own}, label, needed=False)
        self._targets[f"{label}target"] = bool(self._returned and self._returned.moved_until(Streams()))
        self.noticed["labels"] |= f"{label}target" in self._given
        return new.get("target")

    def called(self, outputs: list[torch.Tensor]) -> None:
        """A model that returns its loss has been given the labels."""
        self._returned = Streams() if self._taped else None
        if self._taped and any(not tensor.dim() and tensor.requires_grad for tensor in outputs):
            self.noticed["labels"] = True

    def finish(self, update: int, checks: bool) -> Record:
        if self._taped and checks:
            self._likeness.add(update, self._given, self._own, self._targets)
        if self._taped and (row := _other_shift(self._given, self._own)):
            self.noticed["prepared"] = row
        return {"swapped": self.noticed} if self._taped else {}
