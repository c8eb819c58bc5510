"""What a rerun notes of single operations. It lies in a scratch folder, and is no part of any stored format."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

T = TypeVar("T")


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
    given: list[tuple[str, str]] = []
    """Each tensor argument's name or place, and its digest."""
    shapes: list[list[int]] = []
    parents: list[int | None] = []
    """The operation that made each of those."""
    made: list[str] = []
    cut: bool = False
    """Whether no gradient can pass back through it, though its inputs want one."""
    no_grad: bool = False
    keeps_count: bool = False
    """Whether it changed a vector that it was given, as batch norm does its statistics."""
    custom: str | None = None
    """The autograd function whose result it gave."""
    gradient: str | None = None
    reached: int = 0
    """Its place in the backward pass."""


class Backward(msgspec.Struct):
    """The operations that lead to one micro-batch's outputs and loss, in order."""

    operations: list[Operation]
    losses: list[int]
    outputs: list[int]
    hooks: list[Operation]
    """Those that put a hook on a parameter."""
    draws: list[Operation]
    """Those that drew from torch's global stream, since the last backward pass or seed."""


class Writers(msgspec.Struct):
    """By tensor number: the operation that last wrote it, outside the optimizer."""

    weights: dict[int, Operation] = {}
    gradients: dict[int, Operation] = {}


@dataclass(frozen=True)
class Noted:
    """One rank at one update."""

    folder: Path
    rank: int
    update: int

    def _read(self, name: str, kind: type[T]) -> list[T]:
        path = self.folder / f"{name}-{self.rank}-{self.update}.jsonl"
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        return [msgspec.convert(json.loads(line), kind, str_keys=True) for line in lines if line.endswith(b"\n")]

    def backward(self) -> list[Backward]:
        return self._read("backward", Backward)

    def evaluation(self) -> list[Backward]:
        """Of the first calls that no gradient can pass through."""
        return self._read("evaluation", Backward)

    def writers(self) -> Writers:
        return next(iter(self._read("writers", Writers)), Writers())
