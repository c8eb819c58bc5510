"""Runs a side that reaches NaN or infinity again, for the operator at which that begins."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from parity.compare import causes
from parity.compare.evidence import Evidence, Who, found
from parity.compare.outcome import Outcome
from parity.compare.runs import Run
from parity.compare.values.explaining import place, source_lines
from parity.launch.sides import Side
from parity.record.config import NotFiniteConfig
from parity.trace.values import Origin
from parity.verify.runner import Recorded, Runner


def _origin(runner: Runner, side: Side, updates: list[int]) -> Origin | None:
    """As the script runs by itself, in its real types."""
    name, first = f"not-finite-{runner.runs}", max(1, min(updates) - 1)
    with TemporaryDirectory(prefix=".not-finite-", dir=runner.out.absolute()) as folder:
        config = replace(runner.config, max_steps=max(updates), finish=False, layers_at=None)
        config = replace(config, not_finite=NotFiniteConfig(folder, first))
        again = runner.rerun(name, side, config, " again, for its first NaN or infinity")
        written = [line for path in sorted(Path(folder).iterdir()) for line in path.read_text().splitlines()]
    update = Run(again.trace).read_to_the_end().not_finite
    origins = [each for line in written if (each := msgspec.json.decode(line, type=Origin)).update == update]
    # The other ranks are only given it.
    return min(origins, key=lambda each: (each.given, each.reaches != "the loss"), default=None)


def _evidence(origin: Origin, who: Who, ranks: int) -> Evidence:
    others = {name: place(each) if (each := getattr(origin, name)) else None for name in ("then", "mask")}
    lines = source_lines(who, [origin, origin.then, origin.mask])
    return found(
        "not-finite", "origin", who=who, x=origin, at_x=place(origin), several=ranks > 1, lines=lines, **others
    )


def explain_not_finite(outcome: Outcome, recorded: Sequence[Recorded], runner: Runner) -> None:
    """`recorded` are the sides by themselves. Where both get there, the first to do so is explained, or else B."""
    if outcome.passed or not outcome.complete or runner.rules.starts.no_reruns or runner.peers.count > 1:
        return
    with outcome.explaining():
        due = []
        for number, (run, alone) in enumerate(zip(outcome.runs, recorded, strict=True)):
            own = run if run.trace is alone.trace else Run(alone.trace).read_to_the_end()
            told = (each.update for each in outcome.findings if (each.pattern, each.side) == ("not-finite", run.who))
            if alone.side and (updates := [each for each in (run.not_finite, own.not_finite, *told) if each]):
                due.append((min(updates), -number, alone.side, updates, run))
        if not due:
            return
        *_, side, updates, run = min(due)
        if origin := _origin(runner, side, updates):
            seen = _evidence(origin, run.who, run.world)
            if outcome.verdict == "diverged":
                outcome.explain(outcome.findings[0].cause, lambda known: known.explained(seen))
            else:
                outcome.note(causes.text(seen))
