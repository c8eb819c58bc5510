"""Runs that do not repeat: how far a side lies from itself, and whether two sides lie much further apart than that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from parity.compare import modes
from parity.compare.comparators import Comparator
from parity.compare.engine import compare
from parity.compare.evidence import Evidence, Who, found
from parity.compare.outcome import Outcome
from parity.compare.sketches import Tolerance
from parity.record.config import RecordConfig
from parity.verify.rounding import PERTURBATIONS
from parity.verify.runner import Recorded, Runner

Judge = Callable[[Comparator, int | None], Outcome]
"""Compares two runs with that comparator, for so many updates."""

SAME_SIDE = ("first run", "second run")
MARGIN, LEAST, _CHAOS = 10, 1e-5, 0.5
"""A difference must be so many times the noise, and at least this large. Past the last, no number says anything."""
_BLIND = Tolerance(1e30)
"""Leaves what is no matter of size: batches, modes, settings, lengths and NaNs."""
_REPEATS = 3
"""For a script that only predicts, where nothing magnifies noise."""
_BEFORE_THE_STEP = ("starting weights", "forward", "loss", "backward")


@dataclass
class Control:
    """A further start of one side, held against its first. It is made only when it is needed, and then once."""

    runner: Runner
    first: Recorded
    config: RecordConfig
    mode: modes.Mode = field(default_factory=modes.plain)
    after: int = 0
    """Updates that its traces leave out."""
    again: Recorded | None = None
    measured: Outcome | None = None

    @property
    def perturbed(self) -> bool:
        return self.config.perturb_start is not None

    def start(self, limit: int | None = None) -> Recorded:
        if self.again is None:
            assert self.first.side
            config, name = self.config, f"{self.first.name}-noise-{self.runner.runs}"
            if limit is not None and limit - self.after < (config.max_steps or limit + 1) and not config.inference:
                config = replace(config, max_steps=limit - self.after, finish=False)
            purpose = " on slightly moved weights" if self.perturbed else " again"
            self.again = self.runner.rerun(name, self.first.side, config, f"{purpose}, to measure its noise")
        return self.again

    def held(self, comparator: Comparator, limit: int | None = None) -> Outcome:
        own = limit if limit is None else max(0, limit - self.after)
        mode = replace(self.mode, comparator=comparator, pairing=replace(self.mode.pairing, limit=own))
        return compare(self.first.trace, self.start(limit).trace, mode, SAME_SIDE)

    def measure(self, limit: int | None) -> Outcome:
        self.measured = self.measured or self.held(Comparator(_BLIND), limit)
        return self.measured


def controls_of(runner: Runner, first: Recorded, after: int = 0) -> list[Control]:
    """A plain repeat, and then perturbed starts.

    Noise may push a value across a ReLU's kink in one run of many, and the gap then jumps. A repeat would seldom show
    that. Starts that are moved a little further than noise moves them, and both ways, do.
    """
    config = runner.config if first.side and first.side.users else runner.rules.config
    config = replace(config, scheme=first.trace.scheme)
    moves = [None] * _REPEATS if config.inference else [None, *range(PERTURBATIONS)]
    return [Control(runner, first, replace(config, perturb_start=move), after=after) for move in moves]


class Noise(Comparator):
    """Allows each stage a multiple of the widest gap that any control has shown there, up to that update."""

    def __init__(self, controls: Sequence[Control], tolerance: Tolerance, grows: bool = True, after: int = 0) -> None:
        """It `grows` unless each update starts from the same state, as in a replay."""
        super().__init__(Tolerance(max(LEAST, tolerance.rtol or 0), tolerance.atol))
        self._grows, self._after = grows, after
        self.for_perturbed = False
        """Set if it is to judge a perturbed start, which differs before its first step too."""
        self._rows: dict[str, list[float]] = {}
        self._repeated: dict[tuple[int, str], float] = {}
        """The gaps of the plain repeats alone."""
        for control in controls:
            for (update, stage), gap in (control.measured.tolerated if control.measured else {}).items():
                row, place = self._rows.setdefault(stage, []), max(update, 1) - 1
                row += [0.0] * (place + 1 - len(row))
                row[place] = max(row[place], gap)
                if not control.perturbed:
                    self._repeated[update, stage] = max(gap, self._repeated.get((update, stage), 0.0))
        self._rows = {stage: list(accumulate(row, max)) for stage, row in self._rows.items()}

    def _gap(self, update: int, stage: str) -> float:
        last_bits = (1, "forward") not in self._repeated and self._repeated.get((1, stage), 0.0) < LEAST / MARGIN
        if update == 1 and stage in _BEFORE_THE_STEP and self._grows and last_bits and not self.for_perturbed:
            return 0.0  # No value can have crossed a kink yet, so the perturbed starts would overstate it.
        rows = [self._rows[stage]] if stage in self._rows else self._rows.values()
        return max((row[min(update, len(row)) - 1 if self._grows else -1] for row in rows), default=0.0)

    def at(self, update: int, stage: str) -> Tolerance:
        width = max(MARGIN * self._gap(max(update - self._after, 1), stage), self.tolerance.rtol or 0)
        return replace(self.tolerance, rtol=width) if width < _CHAOS else _BLIND


def _reach(held: Outcome) -> int | None:
    """For how many updates a control agrees with its first run. None if it does to the end."""
    ends = [each.update - (not each.after_training) for each in held.found]
    ends += [] if held.complete else [min(run.updates for run in held.runs)]
    return max(0, min(ends)) if ends else None


def _least(*limits: int | None) -> int | None:
    return min((each for each in limits if each is not None), default=None)


def as_far_as_it_matters(judge: Judge, limit: int | None) -> tuple[int | None, bool]:
    """Up to a difference that is no matter of size, if there is one, and otherwise up to where all numbers are lost."""
    for tolerance in (_BLIND, Tolerance(_CHAOS)):
        if seen := next(iter(judge(Comparator(tolerance), limit).found), None):
            return _least(limit, seen.update + 1 if seen.update else None), tolerance is _BLIND
    return limit, False


def over_the_noise(
    judge: Judge, controls: Sequence[Control], limit: int | None = None, grows: bool = True
) -> tuple[Outcome, int | None]:
    """`diverged` only for a difference that stands after every control, and for how many updates that was asked.

    Controls are started one by one, since each can only take findings away.
    """
    tolerance, after = controls[0].runner.rules.tolerance, controls[0].after
    while True:
        measured = [each for each in controls if each.measured]
        noise, own = Noise(measured, tolerance, grows, after), Noise(measured, tolerance, grows)
        # Held to their own measure too, since some checks, such as that of a step's size, see more as it tightens.
        for each in measured:
            own.for_perturbed = each.perturbed
            reach = _reach(each.held(own, limit))
            limit = _least(limit, None if reach is None else reach + after)
        outcome = judge(noise, limit)
        if outcome.verdict != "diverged" or len(measured) == len(controls):
            return outcome, limit
        next(each for each in controls if not each.measured).measure(limit)


def stands_out(outcome: Outcome, unsteady: Evidence, side: Who) -> None:
    """Says of each finding that noise is not what made it."""
    told = found("reruns", "over-the-noise", noisy=side, first=unsteady, margin=MARGIN)
    for seen in outcome.findings:
        outcome.explain(seen.cause, lambda known: known.explained(told.but(numbers=known.distance is not None)))
