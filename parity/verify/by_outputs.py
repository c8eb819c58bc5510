"""Training whose parameters cannot be paired, as when one side fuses them: each update is judged by its outputs.

An update's gradients and step show in the outputs of the next one.
"""

from collections.abc import Callable
from dataclasses import replace

from parity.compare.evidence import Evidence, found
from parity.compare.outcome import Outcome, Reach
from parity.compare.values.outputs import Matched, match_outputs, which_are_wrong
from parity.compare.values.training import locate
from parity.record.config import ValuesConfig
from parity.trace.values import Observed
from parity.verify.following import training_config
from parity.verify.implementations import EXACT, Implementations

Start = Callable[[int, int, ValuesConfig, bool], Observed]
"""Runs a side by itself up to an update, widened or as it is."""

_GROWTH = 20
"""What is allowed, over the widest gap so far."""
_SMALL, _BLUNTEST = 3e-6, 1e-5
"""A gap that an optimizer can make of rounding, and the drift past which nothing is judged."""


def _of_update(observed: Observed, update: int) -> Observed:
    return Observed([call for call in observed.calls if call.update == update], failure=observed.failure)


class ByOutputs:
    def __init__(self, outcome: Outcome, start: Start, steps: int) -> None:
        self.outcome, self.start, self.steps = outcome, start, steps
        self._wide: dict[int, Observed] = {}

    def _first_update(self, side: int, config: ValuesConfig) -> Observed:
        if config.weights_as:
            return Observed(failure="trains on its weights as they are")
        own, widened = replace(config, widen=None), bool(config.widen)
        if widened and side not in self._wide:
            self._wide[side] = self.start(side, self.steps, replace(own, calls=[]), True)
            return _of_update(self._wide[side], 1)
        return self.start(side, 1, own, widened)

    def judge(self) -> bool:
        """Whether there is an answer."""
        outcome = self.outcome
        first = Implementations(outcome, outcome.sides, self._first_update, update=1)
        judged = first.judge([self._first_update(side, ValuesConfig()) for side in (0, 1)])
        if outcome.reason or judged.comparator != "widened" or any(map(_may_be_a_seed, outcome.findings)):
            return False
        return not outcome.passed or self._later_updates(judged.limit or EXACT)

    def _later_updates(self, limit: float) -> bool:
        outcome, (a, b) = self.outcome, (self._wide[side] for side in (0, 1))
        last = min(max(call.update for call in each.calls) for each in (a, b))
        for update in range(2, last + 1):
            both = _of_update(a, update), _of_update(b, update)
            if not all(each.calls for each in both):
                return False
            outputs = match_outputs(*both, limit)
            if difference := outputs.difference:
                if difference.other_inputs or (difference.distance or 1) < _SMALL:
                    return False
                outcome.add(self._finding(difference, update))
                return True
            limit = max(limit, _GROWTH * outputs.largest_gap)
            if not outputs.comparable or any(each.nan for each in outputs.matched):
                return False
            if limit > _BLUNTEST:
                last = update
                break
        outcome.covered.updates = min(last, outcome.updates)
        if last <= outcome.updates:
            outcome.leave(f"all that follows the forward passes of update {last}", Reach.UPDATES)
        outcome.leave(
            "gradients and steps, beyond what they do to later outputs, since the parameters cannot be paired"
        )
        return last > 1

    def _finding(self, difference: Matched, update: int) -> Evidence:
        """The outputs of the update before agree, so that update is where to look."""
        facts = {"wrong": which_are_wrong(difference), "output": None, "distance": difference.distance}
        seen = found("optimizer", "later-outputs", sides=self.outcome.sides, update=update - 1, **facts)
        seen = seen.but(alternatives=["gradient", "clipping", "learning-rate", "forward"])
        with self.outcome.explaining():
            a, b = (self.start(side, update - 1, training_config(update - 1), True) for side in (0, 1))
            # The losses of other shares of a batch differ anyway.
            same_batches = [call.tokens for call in a.calls] == [call.tokens for call in b.calls]
            for cause in ("loss", "gradient")[not same_batches :]:
                if located := locate(seen.but(cause=cause, pattern="later-outputs", alternatives=[]), a, b, True):
                    return located
        return seen


def _may_be_a_seed(seen: Evidence) -> bool:
    """Other examples may be only that, and so may weights that have nothing in common."""
    return seen.cause == "data-content" or (seen.cause != "precision" and not seen.facts.get("shares_weights"))
