"""The tape's files. Only their owner can read them, and none is unpickled unrestricted."""

from __future__ import annotations

import io
import os
from typing import IO, Any, Callable, Optional

import torch

from ...trace.format import combine, hexed
from .. import context
from ..digest.shards import Piece
from ..digest.tensors import digests, memories, memory_of, of_text, plain
from ..observe.entries import Entry

Held = dict[Entry, tuple[torch.Tensor, Optional[Piece]]]
"""What this rank has of each tensor."""
NARROW = (torch.bfloat16, torch.float16, torch.float32)
_USABLE = 0.97
"""The rest is for the ledger and the replay plans."""


def values_of(entries: list[Entry]) -> Held:
    return {e: (e.tensor, e.piece()) for e in entries if not torch.nn.parameter.is_lazy(e.tensor)}


def narrowed(held: Held) -> Held:
    """Each float64 in the narrowest type that holds it exactly, as a widened run's starting weights mostly have one."""

    def narrow(tensor: torch.Tensor) -> torch.Tensor:
        kinds = (tensor.to(dtype) for dtype in NARROW if tensor.dtype is torch.float64)
        return next((each for each in kinds if torch.equal(each.double(), tensor)), tensor)

    return {entry: (narrow(plain(tensor)), piece) for entry, (tensor, piece) in held.items()}


def gradients_of(entries: list[Entry]) -> Held:
    return {e: (gradient, e.piece(gradient=True)) for e in entries if (gradient := e.grad) is not None}


class Tape:
    def __init__(self, folder: str) -> None:
        self.folder = folder

    def path(self, name: str, rank: int | None = None) -> str:
        own = name if name.startswith("tensors-") else f"rank{context.rank() if rank is None else rank}-{name}"
        return os.path.join(self.folder, own)

    def get(self, name: str | None, rank: int | None = None) -> Any:
        if name is None or not os.path.exists(self.path(name, rank)):
            return None
        return torch.load(self.path(name, rank), map_location="cpu", weights_only=True)


def _private(path: str, flags: int) -> IO[bytes]:
    return open(
        os.open(path, os.O_WRONLY | os.O_CREAT | flags, 0o600), "wb", buffering=0 if flags & os.O_APPEND else -1
    )


class TapeWriter(Tape):
    """Never lets the tape pass `budget` bytes, however many ranks write to it at once.

    A write first books its room, by appending a byte for each unit to a ledger. That is atomic, and tells the total.
    """

    def __init__(self, folder: str, budget: int) -> None:
        super().__init__(folder)
        self.budget, self._unit = int(budget * _USABLE), max(256, budget >> 20)
        self._ledger = os.path.join(folder, "ledger")

    def size(self) -> int:
        return os.path.getsize(self._ledger) * self._unit if os.path.exists(self._ledger) else 0

    def _book(self, size: int, spare: int = 0) -> bool:
        if self.size() + size + spare > self.budget:
            return False
        with _private(self._ledger, os.O_APPEND) as ledger:
            ledger.write(bytes(-(-size // self._unit)))
            return ledger.tell() * self._unit <= self.budget

    def put(self, name: str, value: Any, spare: int = 0) -> bool:
        """Whether it fitted, with `spare` bytes left over."""
        packed = io.BytesIO()
        torch.save(value, packed)
        if fits := self._book(packed.tell(), spare):
            with _private(self.path(name), os.O_TRUNC) as file:
                file.write(packed.getbuffer())
        return fits

    def put_tensors(self, held: Held) -> str | None:
        """One after another, and named by content, so that what the ranks have in common is stored once."""
        tensors, pieces = [plain(tensor) for tensor, _ in held.values()], [piece for _, piece in held.values()]
        numbers = [entry.number for entry in held]
        name, index = f"tensors-{hexed(combine(*numbers, *digests(tensors), of_text(pieces)))}", {}
        try:
            file = _private(self.path(name), os.O_EXCL)
        except FileExistsError:  # It has been written, or another rank is at it, and will tell if it does not fit.
            return name
        with file:
            if not self._book(sum(tensor.nbytes for tensor in tensors)):
                return None
            for number, tensor, piece, memory in zip(numbers, tensors, pieces, memories(tensors)):
                index[number] = file.tell(), str(tensor.dtype)[6:], tuple(tensor.shape), piece and tuple(piece)
                file.write(memory)
        return name if self.put(f"{name}-index", index) else None


class Stored:
    """The tensors that some ranks taped at one moment, read one at a time."""

    def __init__(self, tape: Tape, files: dict[str | None, dict[int, int] | None]) -> None:
        """Each file is given with the numbers that its tensors are asked for by, if not by their own."""
        self._files = []
        for name, places in files.items():
            index = tape.get(name and f"{name}-index") or {}
            self._files.append((tape.path(name or ""), {places[n]: index[n] for n in index} if places else index))

    def _read(self, path: str, offset: int, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        if tensor.numel():
            with open(path, "rb") as file:
                file.seek(offset)
                file.readinto(memory_of(tensor))
        return tensor

    def get(
        self, number: int | None, wanted: Piece | None, change: Callable[[torch.Tensor], torch.Tensor] | None = None
    ) -> torch.Tensor | None:
        """The `wanted` piece of a tensor, whatever pieces it was taped in, after a `change` to the whole."""
        places: dict[Piece | None, tuple[Any, ...]] = {}
        for path, index in self._files:
            if number in index:
                *place, piece = index[number]
                places.setdefault(piece and Piece(*piece), (path, *place))
        if wanted in places and not change:
            return self._read(*places[wanted])
        whole = self._read(*places[None]) if None in places else None
        for piece, where in () if None in places else places.items():
            assert piece
            own = self._read(*where)
            whole = own.new_zeros(piece.whole) if whole is None else whole
            whole = whole.to(torch.promote_types(whole.dtype, own.dtype))  # Each piece may have been narrowed.
            piece.add_to(whole, own.to(whole.dtype))
        if whole is None or (wanted and wanted.whole != whole.shape):
            return None
        whole = change(whole) if change else whole
        return wanted.cut(whole) if wanted else whole
