"""What a rerun notes of single operations. It lies in a scratch folder, and is no part of any stored format."""

import json
from dataclasses import dataclass
from pathlib import Path

import msgspec


class Operation(msgspec.Struct):
    name: str
    where: str | None
    source: str
    via: str | None
    """The user's own line, where `where` is a library's."""
    settings: dict[str, str]
    """The arguments that are no tensors, by name or place."""
    seed: int | None
    """The last that torch was given before it."""
    update: int = 0
    copy: bool = False
    """Whether it only moves or casts its first operand."""
    given: list[tuple[str, str]] = []
    """Each tensor argument's name or place, and its digest."""
    shapes: list[list[int]] = []
    parents: list[int | None] = []
    """The operation that made each of those."""
    made: list[str] = []
    """Empty, as `given` is, where its values were not read."""
    dtype: str | None = None
    """Of its result."""
    cut: bool = False
    """Whether no gradient can pass back through it, though its inputs want one."""
    no_grad: bool = False
    keeps_count: bool = False
    """Whether it changed a vector that it was given, as batch norm does its statistics."""
    custom: str | None = None
    """The autograd function whose result it gave."""
    backward_at: str | None = None
    """Where that has its backward."""
    in_backward: bool = False
    """Whether it ran inside the backward pass, as a hook or a checkpoint's recomputation does."""
    gradient: str | None = None
    reached: int = 0
    """Its place in the backward pass."""
    node: str | None = None
    """In `Graph.nodes`: autograd's name for this step of the operation's backward."""


class Graph(msgspec.Struct):
    """The operations that lead to a pass's outputs and loss, or to tensors that the script holds, in order."""

    operations: list[Operation]
    outputs: list[int]
    hooks: list[Operation]
    """Those that put a hook on a parameter."""
    draws: list[Operation]
    """Those that drew from torch's global stream, since the last backward pass or seed."""
    losses: list[int] = []
    sketches: dict[str, list[float]] = {}
    """By digest, for real numbers: of their asinh."""
    nodes: list[Operation] = []
    """If they were asked for: the steps of the backward pass in order, with the gradients that each got and gave."""

    def values(self) -> set[str]:
        return {digest for each in self.operations for digest in (*each.made, *dict(each.given).values())}


@dataclass(frozen=True)
class Noted:
    """One rank at one update."""

    folder: Path
    rank: int
    update: int
    after: int = 0
    """Of a resumed run: the updates before its first, which it does not count."""

    def graphs(self, kind: str) -> list[Graph]:
        path = self.folder / f"{kind}-{self.rank}-{self.update - self.after}.jsonl"
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        return [msgspec.convert(json.loads(line), Graph) for line in lines if line.endswith(b"\n")]
