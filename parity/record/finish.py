"""Ends training after so many updates, and lets the script go on to whatever follows."""

from __future__ import annotations

import dis
import inspect
from typing import Any

from . import context
from .observe.loaders import LoaderPass

_MAX_STEPS = 1000
"""Each epoch that is left gets one batch, whose step does nothing: an empty one would make many scripts divide by 0."""
_MAX_STEPS_WITHOUT_A_BATCH = 16


def _stop_a_trainer() -> bool:
    for frame in context.frames():
        owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        state: dict[str, Any] = getattr(owner, "__dict__", {})
        if "fit_loop" in state:  # Lightning's
            # Lightning ignores should_stop until its minimums are met.
            state["fit_loop"].min_epochs, state["fit_loop"].epoch_loop.min_steps = 0, None
            state["should_stop"] = True
            return True
        if "callback_handler" in state and "control" in state:  # transformers'
            state["state"].max_steps = state["state"].global_step + 1
            state["control"].should_training_stop = True
            return True
    return False


def _ends_its_loop() -> bool:
    """Whether the code that asks for a batch will take the end of the loader for the end of its loop."""
    frame = next(frame for frame in context.frames() if not context.is_ours(frame))
    if not context.is_the_users(frame):
        return True
    in_a_generator = frame.f_code.co_flags & inspect.CO_GENERATOR  # Most likely one that goes round for ever.
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "FOR_ITER" and not in_a_generator


class Finish:
    def __init__(self) -> None:
        self.begun = self.gave_up = False
        self.sources: list[LoaderPass] = []
        """The passes that fed the latest backward pass."""
        self._steps = self._without_a_batch = 0

    def end_training(self) -> None:
        """At the last update, and at each step that the script still tries."""
        if not _stop_a_trainer():
            for source in self.sources:
                source.cut = True
            self._without_a_batch = 0 if self.sources else self._without_a_batch + 1
            patience = _MAX_STEPS_WITHOUT_A_BATCH if self.begun else 0
            self.gave_up = self._without_a_batch > patience or self._steps > _MAX_STEPS
        self.begun, self.sources, self._steps = True, [], self._steps + 1

    def refuse_step(self, optimizer: Any) -> None:
        """An optimizer passes over a parameter that has no gradient."""
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def next_batch(self, source: LoaderPass) -> StopIteration | None:
        if source.cut and not _ends_its_loop():
            self.gave_up = True
        return StopIteration() if source.cut and not self.gave_up else None
