"""Tries an explanation in a rerun, so that its fix is given only once it has held."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from parity.compare import modes
from parity.compare.engine import compare
from parity.compare.evidence import Evidence, found
from parity.launch.process import Command
from parity.verify.runner import Recorded, Runner

_FURTHER = 20
"""Updates past a finding, for which a changed setting is tried."""


@dataclass(frozen=True)
class Trial:
    name: str
    what: str
    """As it follows "with"."""
    env: dict[str, str] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)

    def run(self, runner: Runner, first: Recorded, updates: int | None) -> Recorded:
        assert first.side
        plain: Callable[[Path], Command] = first.side.command
        side = replace(first.side, command=lambda work: replace(plain(work), env=plain(work).env | self.env))
        runner.treat_alike(side, first.side)
        limit = runner.rules.max_steps
        until = min(filter(None, (updates, limit)), default=None)
        config = replace(runner.config, max_steps=until, finish=runner.config.finish and until == limit)
        name = f"{first.name}-trial-{runner.runs}"
        return runner.rerun(name, side, replace(config, **self.config), f" with {self.what}")


_SEEDS = Trial("seeds", "the global random streams seeded at its start", config={"seed": 0})
_HASHES = Trial("hashes", "PYTHONHASHSEED=0", env={"PYTHONHASHSEED": "0"})
_ALGORITHMS = Trial("algorithms", "torch's deterministic algorithms", config={"deterministic": True})


def steadied(runner: Runner, first: Recorded, unsteady: Evidence, updates: int | None) -> Evidence | None:
    """What makes a script repeat itself for `updates`, if any usual remedy does."""
    trials = [_SEEDS, _HASHES] if unsteady.distance is None else [_ALGORITHMS][runner.config.deterministic :]
    for trial in trials:
        both = compare(trial.run(runner, first, updates).trace, trial.run(runner, first, updates).trace)
        if both.passed and both.updates >= unsteady.update:
            seeded = all(rank.seeds for rank in both.runs[0].ranks.values())
            return found("trial", "repeats", name=trial.name, what=trial.what, seeded=seeded)
    return None


def _the_other_sides(seen: Evidence) -> Trial | None:
    """The first run's value of each setting that differs, where one value holds for the whole run."""
    values = {row[0]: row[1] for row in seen.shown_rows}
    if seen.cause == "topology" and (setup := seen.explanations.get("setup")):
        only_threads = [row[0] for row in setup.rows] == ["threads"]
        env = {"OMP_NUM_THREADS": str(values.get("threads"))}
        return Trial("setting", f"as many threads as {seen.sides[0]}", env=env) if only_threads else None
    if seen.facts.get("tensor") or seen.subject == "class":
        return None
    if seen.cause == "learning-rate" and seen.update == 1 and not seen.facts.get("schedules"):
        values = {"lr": values["learning rate"]}
    elif (seen.cause, seen.pattern) != ("optimizer", "setting"):
        return None
    return Trial("setting", f"the {' and '.join(values)} of {seen.sides[0]}", config={"optimizer_settings": values})


def with_the_other_setting(runner: Runner, a: Recorded, b: Recorded, updates: int, seen: Evidence) -> Evidence | None:
    """Whether that is all there is to the finding. The first run has made `updates`."""
    if not (b.side and (trial := _the_other_sides(seen))):
        return None
    limit = min(updates, seen.update + _FURTHER)
    rest = compare(a.trace, trial.run(runner, b, limit).trace, modes.plain(runner.rules.tolerance, limit))
    if rest.reason:
        return None
    other = next(iter(rest.findings), None)
    if other and (other.cause, other.subject) == (seen.cause, seen.subject):
        return None  # The script sets it again, or the setting is not what it seems.
    return seen.explained(found("trial", "setting", what=trial.what, updates=rest.updates, other=other))
