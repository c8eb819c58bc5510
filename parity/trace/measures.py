"""What --equivalent measures of each update. It lies beside the tape and goes with it, so it has no versions."""

import heapq
from array import array
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from pathlib import Path

from parity.trace.reader import Part
from parity.trace.schema import Opening, Strict


class Sketched(Strict, array_like=True):
    """One rank's piece of a tensor."""

    number: int
    piece: str
    packed: bytes

    def numbers(self) -> "array[float]":
        """The sum of squares, then the buckets."""
        return array("d", self.packed)


class Summed(Strict, array_like=True):
    vectors: int
    squares: float
    features: list[float]


class Vectors(Strict):
    """An output of a model, as vectors along its last dimension."""

    name: str
    all: Summed
    used: Summed | None = None
    """Those that reach the loss."""
    gradient: list[float] = []
    sample: list[list[float]] = []
    """In the first updates: a few projections of some of its vectors."""


class Pass(Strict):
    """A micro-batch."""

    outputs: list[Vectors]
    calls: int
    choices: list[int]
    """How many classes each classifying loss chose among."""
    dropout: dict[str, int]
    """How often each rate would have been used, or 0 if that is not known."""
    from_a_loss: bool = True
    """Or else from the gradient that a later stage has sent."""


class Measures(Opening, tag="measures"):
    passes: list[Pass]
    starts: list[Sketched]
    after: list[Sketched]
    """The trained weights and the buffers."""
    batch_norm: bool
    coarse: bool
    """Whether anything was seen to be rounded to half precision or TF32."""
    uncompiled: str | None
    before: list[Sketched] = []
    used: list[Sketched] = []
    """What the model computes with, where `before` has master weights."""
    raw: list[Sketched] = []
    at_clip: bool = False
    """Whether `raw` is as torch's clipping got the gradients, or else as backward left them."""
    applied: list[Sketched] = []
    coarsest: float = 0.0
    """In a widened run: the machine epsilon of the narrowest type that it has asked for."""
    rounded: dict[str, str] = {}
    """Likewise the values that came to torch already rounded, since the last update: see `Widening.rounded`."""
    copies: bool = False
    """Whether a copy of the weights, such as a moving average, has gone onto the tape."""


class Evaluated(Opening, tag="evaluated"):
    """One rank's evaluation after an update."""

    update: int
    drew: bool
    """Whether it drew random numbers."""
    dropout: bool | str
    """Whether it would have used dropout, had that not been switched off, or the line that would have."""
    outputs: dict[str, list[tuple[float, float, float, bool]]]
    """By name: for a sample of its vectors, the key that chose it, two projections, and whether it may be padding."""


def _files(folder: Path) -> list[Path]:
    return sorted(folder.glob("rank-*.jsonl"), key=lambda path: int(path.stem.removeprefix("rank-")))


def read_measures(folder: Path) -> Iterator[list[Measures]]:
    """Each update's, in the order of the ranks."""
    return map(list, zip(*(Part[Measures](Measures, file) for file in _files(folder)), strict=False))


def read_evaluated(folder: Path) -> Iterator[list[Evaluated]]:
    """Those after each update that has any."""
    ranks = (Part[Evaluated](Evaluated, file) for file in _files(folder / "evaluated"))
    by_update = attrgetter("update")
    return (list(group) for _, group in groupby(heapq.merge(*ranks, key=by_update), by_update))
