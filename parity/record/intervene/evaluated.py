"""A sample of each evaluation's output vectors, which does not depend on how examples fall to batches or ranks.

A vector is chosen by its own value, so two runs that make the same vectors choose the same ones.
"""

from __future__ import annotations

import os
from typing import Any

import torch

from ...trace.format import EVALUATED_VECTORS
from ...trace.writer import RankWriter
from .. import context
from ..digest.fields import argument_leaves, readable
from ..observe.calls import Call
from ..observe.randomness import Streams
from ..recorder import Recorder
from .dropout import DROPPED

_WAVES = 1e3
"""Enough to scatter the keys of a model's outputs, and few enough that rounding hardly moves one."""


def _padding(given: list[tuple[str, torch.Tensor]], shape: torch.Size) -> torch.Tensor | None:
    """The positions that a mask leaves out, or else those at which a row of tokens repeats its first or last."""
    fitting = [(name, t) for name, t in given if t.dim() == 2 and t.shape == shape]
    for name, tensor in fitting:
        if "mask" in name:  # Some masks mark the padding, and some the tokens.
            return tensor.bool() if "pad" in name else tensor == 0
    tokens = next((t for _, t in fitting if not t.is_floating_point() and t.dtype is not torch.bool), None)
    if tokens is None:
        return None
    leading = (tokens == tokens[:, :1]).cumprod(1)
    return (leading + (tokens == tokens[:, -1:]).flip(1).cumprod(1).flip(1)).bool()


def _lowest(rows: torch.Tensor) -> torch.Tensor:
    return rows[rows[:, 0].argsort()[:EVALUATED_VECTORS]]


class EvaluatedVectors:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, recorder.passes.on_evaluated = recorder, self._take
        self._writer: RankWriter | None = None
        self._given: list[tuple[str, torch.Tensor]] = []
        self._outputs: dict[str, torch.Tensor] = {}
        self._drew = self._dropout = False

    def calling(self, args: Any, kwargs: dict[str, Any]) -> None:
        self._given = argument_leaves(args, kwargs) if self._recorder.widening else []

    def called(self, call: Call, vectors: list[tuple[str, torch.Tensor, torch.Tensor]]) -> None:
        """Whether it was an evaluation shows only later."""
        given, self._given, outputs = readable(self._given), [], {}
        for name, tensor, values in (each for each in vectors if each[1].dim() > 1):  # Or it runs across examples.
            padding = _padding(given, tensor.shape[:-1])
            if padding is None or padding.numel() != len(values):
                padding = torch.zeros(len(values))
            x, y = values[:, :2].cpu().nan_to_num(1e30, 1e30, 1e30).unbind(1)
            outputs[name] = _lowest(torch.stack([(x.asinh() * _WAVES).sin().abs(), x, y, padding.flatten().to(x)], 1))
        call.kept = outputs, bool(call.since.moved_until(Streams())), DROPPED.in_this_call

    def _take(self, call: Call) -> None:
        outputs, drew, dropout = call.kept or ({}, False, False)
        self._drew, self._dropout = self._drew or drew, self._dropout or dropout
        for name, rows in outputs.items():
            self._outputs[name] = _lowest(torch.cat([self._outputs.get(name, rows[:0]), rows]))

    def write(self) -> None:
        outputs = {name: [(*row[:3], bool(row[3])) for row in rows.tolist()] for name, rows in self._outputs.items()}
        if outputs and self._recorder.updates:
            if self._writer is None:
                os.makedirs(folder := os.path.join(str(self._recorder.config.measures), "evaluated"), exist_ok=True)
                self._writer = RankWriter(folder, context.rank(), trains=True)
            facts = {"update": self._recorder.updates, "drew": self._drew, "dropout": self._dropout}
            self._writer.write("evaluated", {**facts, "outputs": outputs})
        self._outputs, self._drew, self._dropout = {}, False, False
