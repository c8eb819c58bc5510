"""What --equivalent measures of each update. It lies beside the tape and goes with it, so it has no versions."""

from array import array
from collections.abc import Iterator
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


class Pass(Strict):
    """A micro-batch."""

    outputs: list[Vectors]
    calls: int
    choices: list[int]
    """How many classes each classifying loss chose among."""
    dropout: dict[str, int]
    """How often each rate would have been used, or 0 if that is not known."""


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
    raw: list[Sketched] = []
    at_clip: bool = False
    """Whether `raw` is as torch's clipping got the gradients, or else as backward left them."""
    applied: list[Sketched] = []


def read_measures(folder: Path) -> Iterator[list[Measures]]:
    """Each update's, in the order of the ranks."""
    files = sorted(folder.glob("rank-*.jsonl"), key=lambda path: int(path.stem.removeprefix("rank-")))
    return map(list, zip(*(Part[Measures](Measures, file) for file in files), strict=False))
