"""What a script keeps beside its weights, and the tape leaves alone: copies of them, and unsaved buffers."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from ...trace.format import Record
from ..digest.shards import local
from ..digest.tensors import digests
from ..observe.copies import Sample, is_whole, live_tensors, sample
from ..observe.entries import Entry
from ..recorder import Recorder
from .distributions import rounding_of

_OF_THE_LAG = 1e-3
"""Two copies are the same if their gap is under this share of their distance from the weight, plus rounding."""


def exact_copies(entries: list[Entry]) -> dict[Entry, list[torch.Tensor]]:
    """The script's other tensors that hold these values, as a moving average or a target network does at first."""
    own = [local(entry.tensor).data for entry in entries]
    others = list(live_tensors({tensor.shape for tensor in own})) if entries else []
    by_digest: dict[int, list[torch.Tensor]] = {}
    for other, digest in zip(others, digests(others)):
        by_digest.setdefault(digest, []).append(other)
    found = zip(entries, digests(own))
    return {entry: [each for each in by_digest.get(digest, ()) if each is not entry.tensor] for entry, digest in found}


class Snapshots:
    """Each side takes one at the same moments, and the second compares the two."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._buffers: dict[Entry, tuple[Sample, Sample]] = {}
        """Each side's values at the moment before."""
        self._update = 0

    def stepping(self, entries: list[Entry]) -> str | None:
        """This moment's name. Just before a step, every script has done what follows the last, wherever it does it."""
        self.recorder.copies.stepped.update(entries)
        before, self._update = self._update, self.recorder.updates + 1
        return f"snapshot{self._update}" if self._update != before else None  # LBFGS comes here several times.

    def at_exit(self) -> str:
        return f"snapshot{self.recorder.updates}-exit"

    def is_due(self) -> bool:
        """At updates 2, 8, 32 and so on, and at the last: a search goes through all of Python's objects."""
        update = self._update
        return update == self.recorder.max_steps or (not update & (update - 1) and not update.bit_length() % 2)

    def _trained(self) -> list[Entry]:
        return list(filter(is_whole, self.recorder.copies.trained()))

    def _copies(self, trained: list[Entry]) -> dict[int, list[tuple[Sample, float]]]:
        """By the weight's number: each copy's values, and the rounding of its type."""
        found: dict[int, list[tuple[Sample, float]]] = {}
        for entry, tensor in self.recorder.copies.search(trained):
            if entry:
                found.setdefault(entry.number, []).append((sample(tensor), rounding_of(tensor, entry.tensor)))
        return found

    def _unsaved(self) -> list[Entry]:
        return [e for e in self.recorder.registry.entries if e.kind == "cache" and e.tensor.numel() and is_whole(e)]

    def take(self) -> Record:
        """Empty if there is nothing to compare."""
        found = {
            "copies": self._copies(self._trained()),
            "buffers": {e.number: (e.shape, sample(e.tensor), rounding_of(e.tensor)) for e in self._unsaved()},
            "sharded": any(entry.piece() for entry in self.recorder.copies.stepped if entry.holder),
        }
        return found if any(found.values()) else {}

    def other_copies(self, taped: Record, numbers: dict[int, int]) -> Iterator[tuple[Entry | None, list[str] | None]]:
        """For each weight whose copies differ, a description of each side's, or None if only the tape has one."""
        trained = {numbers.get(entry.number): entry for entry in self._trained()}
        own = self._copies(list(trained.values())) if taped["copies"] else {}
        for number, theirs in taped["copies"].items():
            entry = trained.get(number)
            if entry is None or entry.number not in own:
                yield entry, None
                continue
            weight, mine = sample(entry.tensor), own[entry.number]
            alone = [
                [copy for copy in side if not any(_same(copy, other, weight) for other in others)]
                for side, others in ((theirs, mine), (mine, theirs))
            ]
            if alone[0]:
                lags = [math.dist(side[0][0], weight) / (math.hypot(*weight) or 1) for side in alone if side]
                yield entry, [f"{lag:.3%} from the weights" for lag in lags] if alone[1] else None

    def other_buffers(self, taped: Record, numbers: dict[int, int]) -> Iterator[tuple[Entry, list[str]]]:
        """Only those that move as training goes on. A table that is built once may be laid out in any way."""
        for entry in self._unsaved():
            shape, theirs, rounding = taped["buffers"].get(numbers.get(entry.number), (None, [], 0.0))
            if shape == entry.shape:
                mine = sample(entry.tensor)
                moved = self._buffers.get(entry, (theirs, mine)) != (theirs, mine)
                self._buffers[entry] = theirs, mine
                if moved and not _same((theirs, rounding), (mine, rounding_of(entry.tensor)), theirs):
                    yield entry, [f"mean {sum(side) / len(side):.6g}" for side in (theirs, mine)]


def _same(first: tuple[Sample, float], second: tuple[Sample, float], weight: Sample) -> bool:
    allowed = _OF_THE_LAG * math.dist(first[0], weight) + max(first[1], second[1]) * math.hypot(*first[0])
    return math.dist(first[0], second[0]) <= allowed
