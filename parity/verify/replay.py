"""Replay: tape the first run, watch the second on its own, then run the second again on the first one's state."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from parity.compare.alignment import Alignment, align
from parity.compare.engine import compare, inspect
from parity.compare.layers import name_layer
from parity.compare.replayed import ReplayDiagnosis
from parity.compare.result import Result
from parity.console import plural, short
from parity.launch.sides import Side
from parity.storage import remove
from parity.verify.runner import Recorded, Runner

DEFAULT_UPDATES, DEFAULT_GIGABYTES = 200, 8.0
_FULL_DETAIL = {"list_batches": True, "exact_gradients": True}


class Taped:
    """A first run, with the tape that others are replayed from."""

    def __init__(self, runner: Runner, name: str, side: Side, tape: Path) -> None:
        options, self.runner, self.tape = runner.rules.replay, runner, tape
        self.limit = min(filter(None, (options.replay_updates, runner.rules.max_steps)), default=DEFAULT_UPDATES)
        size = int((options.replay_size or DEFAULT_GIGABYTES) * 1e9)
        # Layers too, at the first update: this run need not be seeded, so it cannot be run again for them.
        settings: dict[str, Any] = {
            "max_steps": self.limit,
            "tape": str(tape),
            "tape_bytes": size,
            "layers_at": 1,
            **_FULL_DETAIL,
        }
        self.first = runner.record(name, side, purpose=", onto the tape", **settings)
        run, _, _ = inspect(self.first.trace)
        self.stopped, self.usable = run.stopped, run.updates > 0 and not run.problem()
        # One update more than a finished first run made, to see whether the second would go on.
        self.steps = run.updates if run.stopped else run.updates + 1

    def watch(self, name: str, side: Side) -> Recorded:
        """What the second run would have used, had it been left alone."""
        settings: dict[str, Any] = {"max_steps": self.steps, **_FULL_DETAIL}
        return self.runner.record(f"{name}-alone", side, purpose=" on its own", **settings)

    def against(self, name: str, alone: Recorded, keys: tuple[str, str]) -> Result:
        runner, first, side = self.runner, self.first, alone.side
        assert side is not None
        plain = compare(first.trace, alone.trace, runner.rules.tolerance, keys)
        plain.extra = {"replay": True, "neutralised": [], "unchecked": []}
        no_training = not all(facts["updates"] for facts in plain.sides.values())
        other_ranks = first.trace.ranks.keys() != alone.trace.ranks.keys() or any(
            finding.cause == "topology" and finding.distance is None for finding in plain.findings
        )
        if not self.usable or inspect(alone.trace)[0].problem() or no_training or other_ranks:
            plain.extra["unchecked"] = [
                "everything after this, since replay needs two runs that train on the same ranks"
            ]
            return plain
        alignment = align(first.trace, alone.trace, (plain.labels[0], plain.labels[1]))
        if alignment.obstacle:
            return self._finish(plain, alignment, replayed=False)
        script = self.tape / f"{name}.json"
        script.touch(0o600)
        script.write_text(json.dumps(alignment.scripts))
        settings: dict[str, Any] = {
            "max_steps": self.steps,
            "tape": str(self.tape),
            "script": str(script),
            **_FULL_DETAIL,
        }
        replayed = runner.record(
            name, side, purpose=f" on {plain.labels[0]}'s weights, batches and random state", **settings
        )
        result = compare(
            first.trace, replayed.trace, runner.rules.tolerance, keys, diagnose=lambda s: ReplayDiagnosis(s, alignment)
        )
        result.warnings = plain.warnings  # These are about each script as it runs by itself.
        self._look_closer(result, replayed, settings)
        return self._finish(result, alignment, replayed=True)

    def _look_closer(self, result: Result, replayed: Recorded, settings: dict[str, Any]) -> None:
        """Where only numbers differ, replay once more: from the same state, a script must repeat itself."""
        finding = next((f for f in result.findings if f.distance is not None and f.cause != "evaluation"), None)
        if finding is None or result.verdict != "diverged" or replayed.side is None:
            return
        settings = settings | {"max_steps": finding.update, "layers_at": finding.update}
        again = self.runner.record(f"{replayed.name}-again", replayed.side, purpose=" on the tape again", **settings)
        control = compare(replayed.trace, again.trace, self.runner.rules.tolerance)
        if any(found.distance is not None for found in control.findings):
            finding.cause, finding.evidence = (
                "nondeterminism",
                f"{replayed.side.label} does not repeat itself from the same state.",
            )
            result.verdict, result.reason = "inconclusive", finding.evidence
        elif finding.cause in ("forward", "gradient") and finding.update == 1:
            name_layer(finding, self.first.trace, again.trace)

    def _finish(self, result: Result, alignment: Alignment, replayed: bool) -> Result:
        unchecked, updates = list(alignment.unchecked), self.steps
        if self.stopped:
            bound = "--replay-size" if updates < self.limit else "--replay-updates"
            unchecked.insert(0, f"everything after {plural(updates, 'update')}, the run's length included ({bound})")
            result.notes = [note for note in result.notes if "were ended after" not in note]
        if alignment.obstacle:
            result.verdict, result.reason = "inconclusive", f"Replay is not possible: {alignment.obstacle}."
            result.findings, result.tensors = alignment.findings[:1], []
        faults = {finding.cause for finding in result.findings}
        neutralised = [entry for cause, entry in alignment.neutralised.items() if cause not in faults]
        result.extra = {"replay": True, "neutralised": neutralised if replayed else [], "unchecked": unchecked}
        if self.runner.rules.replay.keep_tape:
            result.extra["tape"] = str(self.tape)
            result.notes.append(f"The tape in {short(self.tape)} holds real data and weights.")
        return result


@contextmanager
def taped(runner: Runner, name: str, side: Side) -> Iterator[Taped]:
    tape = runner.out / f"tape-{name}"
    tape.mkdir(0o700)
    try:
        yield Taped(runner, name, side, tape)
    finally:
        if not runner.rules.replay.keep_tape:
            remove(tape)
