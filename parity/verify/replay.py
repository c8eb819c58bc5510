"""Replay: tape the first run, watch the second on its own, then run the second again on the first one's state."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from parity.compare.alignment import Alignment
from parity.compare.comparison import Comparison
from parity.compare.depth import EveryCause
from parity.compare.engine import compare
from parity.compare.evidence import Who
from parity.compare.layers import first_layer
from parity.compare.noise import noise_under_replay
from parity.compare.pairing.ranks import RankWithRank
from parity.compare.replay.aligner import Aligner
from parity.compare.warnings import inspect
from parity.console import plural, short
from parity.launch.sides import Side
from parity.report.result import About, Replayed
from parity.storage import remove
from parity.verify.answer import Answer
from parity.verify.runner import Recorded, Runner

DEFAULT_UPDATES, DEFAULT_GIGABYTES = 200, 8.0
_FULL_DETAIL = {"for_replay": True}


class Taped:
    """A first run, with the tape that others are replayed from."""

    def __init__(self, runner: Runner, name: str, side: Side, tape: Path, undone: bool) -> None:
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
        self.first = runner.record(name, side, purpose=", onto the tape", undone=undone, **settings)
        run = inspect(self.first.trace).run
        self.stopped = run.stopped
        # One update more than a finished first run made, to see whether the second would go on.
        self.steps = run.updates if run.stopped else run.updates + 1

    def watch(self, name: str, side: Side, undone: bool) -> Recorded:
        """What the second run would have used, had it been left alone."""
        settings: dict[str, Any] = {"max_steps": self.steps, **_FULL_DETAIL}
        return self.runner.record(f"{name}-alone", side, purpose=" on its own", undone=undone, **settings)

    def against(self, name: str, alone: Recorded) -> Answer:
        runner, first, side, aligner = self.runner, self.first, alone.side, Aligner()
        assert side is not None
        plain = compare(first.trace, alone.trace, runner.rules.tolerance, watchers=[aligner])
        other_ranks = first.trace.ranks.keys() != alone.trace.ranks.keys() or any(
            found.evidence.cause == "topology" for found in plain.findings
        )
        if plain.problems or not all(run.updates for run in plain.context.runs) or other_ranks:
            unchecked = "everything after this, since replay needs two runs that train on the same ranks"
            return Answer(plain, About(Replayed([], [unchecked])))
        alignment = aligner.alignment
        if alignment.obstacle:
            return self._finish(plain, alignment, replayed=False)
        script = self.tape / f"{name}.json"
        script.touch(0o600)
        script.write_text(json.dumps({rank: asdict(each) for rank, each in alignment.scripts.items()}))
        settings: dict[str, Any] = {
            "max_steps": self.steps,
            "tape": str(self.tape),
            "script": str(script),
            "rerun": True,
            **_FULL_DETAIL,
        }
        purpose = f" on {plain.context.sides[0]}'s weights, batches and random state"
        replayed = runner.record(name, side, purpose=purpose, **settings)
        comparison = compare(first.trace, replayed.trace, runner.rules.tolerance, RankWithRank(alignment), EveryCause())
        comparison.remarks += replayed.remarks
        comparison.warnings = plain.warnings  # These are about each script as it runs by itself.
        self._look_closer(comparison, replayed, settings)
        return self._finish(comparison, alignment, replayed=True)

    def _look_closer(self, comparison: Comparison, replayed: Recorded, settings: dict[str, Any]) -> None:
        """Where only numbers differ, replay once more: from the same state, a script must repeat itself."""
        findings = comparison.findings
        found = next((f for f in findings if f.evidence.distance is not None and f.cause != "evaluation"), None)
        if found is None or comparison.verdict != "diverged" or replayed.side is None:
            return
        settings = settings | {"max_steps": found.update, "layers_at": found.update}
        again = self.runner.record(f"{replayed.name}-again", replayed.side, purpose=" on the tape again", **settings)
        control = compare(replayed.trace, again.trace, self.runner.rules.tolerance)
        if control.problems or control.context.runs[1].updates < found.update:
            return
        if any(each.evidence.distance is not None for each in control.findings):
            unsteady = findings[findings.index(found)] = noise_under_replay(found, Who(replayed.side.label))
            comparison.doubts.append(unsteady.text())
        elif found.cause in ("forward", "gradient") and found.update == 1:
            found.layer = first_layer(found, self.first.trace, again.trace)

    def _finish(self, comparison: Comparison, alignment: Alignment, replayed: bool) -> Answer:
        unchecked, updates = list(alignment.unchecked), self.steps
        if self.stopped:
            bound = "--replay-size" if updates < self.limit else "--replay-updates"
            unchecked.insert(0, f"everything after {plural(updates, 'update')}, the run's length included ({bound})")
        if alignment.obstacle:
            comparison.doubts = [f"Replay is not possible: {alignment.obstacle}."]
            comparison.context.alignment = alignment
            comparison.context.findings, comparison.furthest = alignment.findings[:1], []
        faults = {found.cause for found in comparison.findings}
        neutralised = [entry for cause, entry in alignment.neutralised.items() if replayed and cause not in faults]
        about = About(Replayed(neutralised, unchecked))
        if self.runner.rules.replay.keep_tape:
            about.tape = str(self.tape)
            comparison.remarks.append(f"The tape in {short(self.tape)} holds real data and weights.")
        return Answer(comparison, about)


@contextmanager
def taped(runner: Runner, name: str, side: Side, undone: bool) -> Iterator[Taped]:
    tape = runner.out / f"tape-{name}"
    tape.mkdir(0o700)
    try:
        yield Taped(runner, name, side, tape, undone)
    finally:
        if not runner.rules.replay.keep_tape:
            remove(tape)
