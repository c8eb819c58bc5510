"""Sorts forward passes into those of a training step and those of an evaluation, which shows only afterwards."""

from __future__ import annotations

from ...trace.format import Record
from .calls import Call
from .evaluation import Evaluation
from .signs import Evaluated

# Passes without gradients wait this long to show whether they were part of a training step, as a teacher's are.
_LOOKBACK = 16
_SPENT_LOOKBACK = 512
"""The same for those whose graphs are gone, as in an evaluation without no_grad."""


class Passes:
    def __init__(self, list_batches: bool, list_calls: bool, like_format_1: bool) -> None:
        self._like_format_1 = like_format_1
        self.pending: list[Call] = []
        self.aside = Evaluation()
        """The calls on other threads than the one that trains."""
        self.loaders = Evaluated()
        self._lists = list_batches, list_calls
        self._evaluation = Evaluation(*self._lists)

    def _evaluated(self, call: Call) -> None:
        self._evaluation.add(call)
        self.loaders.evaluated(call)

    def add(self, call: Call) -> None:
        self.pending.append(call)
        if len(self.pending) > _LOOKBACK and not self.pending[-_LOOKBACK - 1].grad:
            self._evaluated(self.pending.pop(-_LOOKBACK - 1))
        if (
            not self._like_format_1
            and len(self.pending) > _SPENT_LOOKBACK
            and self.pending[-_SPENT_LOOKBACK - 1].is_spent
        ):
            self._evaluated(self.pending.pop(-_SPENT_LOOKBACK - 1))

    def behind_backward(self) -> list[Call]:
        """Takes out the calls that a backward pass has come through, with those that fed them."""
        used = [call for call in self.pending if call.reached]
        models = {call.model for call in used}
        calls: list[Call] = []
        rest: list[Call] = []
        for call in self.pending:
            helper = not call.reached and not any(map(call.model.holds, models)) and call.shares_data_with(used)
            helper = helper and (self._like_format_1 or not call.has_other_batch_than(used))
            (calls if call.reached or helper else rest).append(call)
        # A later pass with gradients may still get its own backward pass. The others were evaluation.
        later = self.pending[self.pending.index(used[-1]) :] if used else self.pending
        self.pending = [call for call in rest if call.grad and call in later]
        for call in rest:
            if call not in self.pending:
                self._evaluated(call)
        self.loaders.trained(calls)
        return calls

    def flush(self) -> None:
        for call in self.pending:
            self._evaluated(call)
        self.pending = []

    def take_evaluation(self) -> Record | None:
        evaluation, self._evaluation = self._evaluation, Evaluation(*self._lists)
        return evaluation.describe() if evaluation.calls else None
