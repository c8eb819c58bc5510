"""A call's batch as examples and positions, and its outputs as a vector for each of those."""

from __future__ import annotations

import contextlib
import inspect
import re
from typing import Any

import torch

from ...trace.format import Record
from ..digest.fields import leaves
from .sums import epsilon, real, storage, sums

_NO_DATA = re.compile("mask|pos|place|type|segment|label|len|offset|cache|past")
_FIRST_CHOICES = ("decoder_input_ids", "tgt", "input_ids")


def named_inputs(function: Any, args: Any, kwargs: dict[str, Any]) -> list[tuple[str, torch.Tensor]]:
    names: list[str] = []
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    names += map(str, range(len(names), len(args)))
    found = (leaf for key, value in (*zip(names, args), *kwargs.items()) for leaf in leaves(value, key))
    return [(name, tensor) for name, tensor in found if storage(tensor)]


class Batch:
    """A batch of images or of plain vectors has one position in each example."""

    def __init__(self, inputs: list[tuple[str, torch.Tensor]]) -> None:
        self.inputs = inputs
        data = {name: each for name, each in inputs if each.dim() and not _NO_DATA.search(name)}
        data = data or {name: each for name, each in inputs if each.dim()}
        self.data = next((data[name] for name in (*_FIRST_CHOICES, *data) if name in data), None)
        self.examples = self.length = 1
        self.of_tokens = False
        self.tokens = [0.0]
        """A token's id, or else a number that stands for the values at its place."""
        if self.data is not None:
            self._read(real(self.data))
        masks = (each for name, each in inputs if "mask" in name or each.dtype is torch.bool)
        self.padding = next(filter(None, map(self._padding, masks)), []) if self.length > 1 else []

    def _read(self, data: torch.Tensor) -> None:
        self.of_tokens = not data.is_floating_point() and data.dim() <= 2
        if self.of_tokens:
            self.examples, self.length = data.reshape(-1, data.shape[-1]).shape
            self.tokens = data.flatten().double().tolist()
        else:
            self.examples, self.length = len(data) if data.dim() > 1 else 1, data.shape[1] if data.dim() == 3 else 1
            self.tokens = [float(f"{row[0]:.6g}") for row in sums(data.reshape(self.examples * self.length, -1))]

    def _padding(self, mask: torch.Tensor) -> list[int]:
        """Masks come in both senses. The padding is the part that holds one token throughout."""
        if mask.dim() < 2 or len(mask) != self.examples or mask[0].numel() != mask.shape[-1] or mask is self.data:
            return []
        if mask.shape[-1] < self.length:
            return []
        marked = real(mask).reshape(self.examples, -1)[:, -self.length :] != 0
        for padded in (~marked, marked):
            places: list[int] = padded.flatten().nonzero().flatten().tolist()
            if len({self.tokens[place] for place in places}) == 1 and not padded.all(1).any():
                return places
        named = any(name.endswith("attention_mask") and each is mask for name, each in self.inputs)
        return (~marked).flatten().nonzero().flatten().tolist() if named and not self.of_tokens else []

    def by_token(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """With examples and positions as its first two axes, if its shape shows where they are."""
        shape, grid = tuple(tensor.shape), (self.examples, self.length)
        if shape[:2] == grid:
            return tensor
        if shape[:1] == (grid[0] * grid[1],):
            return tensor.unflatten(0, grid)
        if shape[:2] == grid[::-1]:
            return tensor.transpose(0, 1)
        if shape[:1] == grid[:1] and grid[1] in shape[2:]:
            return tensor.movedim(shape.index(grid[1], 2), 1)
        return tensor[None, None] if grid == (1, 1) else None

    def _rows(self, tensor: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
        """An output's vectors, and the token that each belongs to. There are none for an output of the whole batch."""
        shape, count = tuple(tensor.shape), self.examples * self.length
        fits = self.by_token(tensor) if tensor.dim() < 4 or self.length == 1 else None
        if fits is not None and (shape[:1] != (self.examples,) or shape[1:2] == (self.length,) or self.length == 1):
            return fits.flatten(0, 1), list(range(count))
        if shape[:1] != (self.examples,) or (self.of_tokens and tensor.dim() > 3):
            return tensor[None], []
        starts = range(0, count, self.length)
        if self.of_tokens and tensor.dim() > 1 and shape[1] < self.length:
            last = tensor.dim() == 3 or shape[1] == self.length - 1 > 4  # The last logits, or each token's score.
            if last:
                ends = (range(start + self.length - shape[1], start + self.length) for start in starts)
                places = [place for end in ends for place in end]
                if shape[1] > 1:
                    return tensor.flatten(0, 1), places
        padding = set(self.padding)
        return tensor, [max(set(range(start, start + self.length)) - padding, default=start) for start in starts]

    def describe(self) -> Record:
        return {"length": self.length, "of_tokens": self.of_tokens, "tokens": self.tokens, "padding": self.padding}

    def describe_outputs(self, result: Any) -> list[Record]:
        found = []
        for name, tensor in leaves(result):
            if storage(tensor):
                rows, places = self._rows(real(tensor))
                record = {"name": name, "shape": [size for size in rows.shape[1:] if size > 1], "places": places}
                record["rows"] = [row[2:] for row in sums(rows.reshape(len(rows), -1), output=True)]
                found.append(record | {"epsilon": epsilon(tensor.dtype)})
        return found
