"""What a start notes of a model's calls and values. It lies in a scratch folder, and is no part of a stored format."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

Sums = list[float]
"""The sum of |x|, the sum and the norm, which ignore order, and four projections, which do not."""
Sketch = list[float]
"""The norm and the projections alone."""
Line = tuple[str, str]
"""Its file and number, and its source."""


class Output(msgspec.Struct):
    name: str
    shape: list[int]
    """Of one row, without axes of length 1."""
    rows: list[Sketch]
    places: list[int]
    """The token that each row belongs to. Empty where the one row is of the whole batch."""
    epsilon: float = 0.0


class Call(msgspec.Struct):
    """Of a model, from outside any other. A token's place counts through all the examples of its batch."""

    number: int
    length: int
    of_tokens: bool
    tokens: list[float]
    """Each one's id, or else a number that stands for the input at that place."""
    padding: list[int]
    followed: list[int]
    """The tokens for which each value has sums."""
    outputs: list[Output]
    epsilon: float
    """Of the narrowest type that it computes in, or asks to."""
    model: int = 0
    update: int = 1
    stored_epsilon: float = 0.0
    """Of the narrowest type that holds all its weights."""
    weights: float = 0.0
    """A sum that tells other weights apart."""
    literals: list[tuple[Line, list[str | float]]] = []
    """The user's lines that hold what may be settings or parts of weights' names, if no earlier call has given them."""
    rank: int = 0


class Operator(msgspec.Struct, kw_only=True, eq=False):
    name: str
    line: Line | None = None
    via: Line | None = None
    """The user's call, where `line` is in a library or in a helper."""
    caller: Line | None = None
    """The same, and also where `line` is in a module's own `forward`."""
    in_library: bool = False
    settings: dict[str, Any] = {}
    """The arguments that are no tensors."""


class Value(Operator, kw_only=True, eq=False):
    """A tensor, as an operator left it."""

    kind: Literal["made", "input", "weight", "stored", "opaque"] = "made"
    """One that is stored was there before the call, as a buffer or a cache is."""
    call: int
    module: str | None = None
    parents: list[int]
    varies: bool
    """Whether it depends on the model's input."""
    moves: bool = False
    """Whether its operator did no arithmetic."""
    inside: bool = False
    """Whether it is a step inside a fused operator, worked out only so that the other side can find it."""
    shape: list[int]
    floating: bool
    epsilon: float
    nan: bool = False
    whole: Sums
    tokens: list[Sums] = []
    """For each token that is followed, if its shape shows where they are."""
    size: int = 0
    """Elements for each of those."""
    rows: list[float] = []
    """The sum of |x| of each vector along its last axis."""
    output: bool = False
    loss: bool = False

    axes: list[list[float]] = []
    """Of a weight: the sum of |x| of each row, and of each column."""
    stored_epsilon: float = 0.0
    writers: list[Operator] = []
    """What last wrote it before the call, and the last few operators that led to that."""

    gradient: list[Sums] = []
    whole_gradient: list[float] = []
    """Of an input or a weight: its gradient's sums, and the gradient's product with it."""
    own_backward: Line | None = None
    """Where its autograd function's backward returns."""
    hook: Line | None = None
    """Where a backward hook of the user's returns, which is on it or on its module."""
    cut: bool = False
    """Whether no gradient can pass back through it, though its parents want one."""
    rank: int = 0


class Origin(Operator, kw_only=True, eq=False):
    """The operator at which a NaN or an infinity begins."""

    makes: str
    given: bool = False
    """Whether it only passes on one that no operator was seen to make."""
    inputs: list[dict[str, Any]] = []
    backward: bool = False
    gradient_of: str | None = None
    """The forward operator whose backward it is part of. The line is then that one's."""
    then: "Origin | None" = None
    """Where its infinity turns into a NaN."""
    mask: "Origin | None" = None
    """What wrote a mask that it makes a NaN of."""
    reaches: str = ""
    update: int = 0
    rank: int = 0


@dataclass
class Observed:
    """One start, on all its ranks. A value's parents are places in `values`, and its call one in `calls`."""

    calls: list[Call] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    failure: str | None = None
    """Why it cannot serve."""

    def add_rank(self, rank: int, calls: list[Any], values: list[Any]) -> None:
        first_call, first_value = len(self.calls), len(self.values)
        self.calls += sorted((msgspec.convert(each | {"rank": rank}, Call) for each in calls), key=lambda c: c.number)
        for each in values:
            moved = {"call": first_call + each["call"], "parents": [first_value + n for n in each["parents"]]}
            if each["call"] < len(calls):
                self.values.append(msgspec.convert(each | moved | {"rank": rank}, Value))

    @classmethod
    def read(cls, folder: Path) -> "Observed":
        def lines(path: Path) -> list[Any]:
            written = path.read_bytes().splitlines(keepends=True) if path.exists() else []
            return [json.loads(line) for line in written if line.endswith(b"\n")]

        observed = cls()
        for rank in sorted(int(path.stem.partition("-")[2]) for path in folder.glob("calls-*.jsonl")):
            values = [value for part in lines(folder / f"values-{rank}.jsonl") for value in part]
            observed.add_rank(rank, lines(folder / f"calls-{rank}.jsonl"), values)
        for failure in (each for path in folder.glob("failure-*.jsonl") for each in lines(path)):
            observed.failure = f"could not be observed: {failure['error']}"
        return observed
