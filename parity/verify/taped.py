"""A first run, with the tape that replay and equivalence give to others."""

from dataclasses import replace
from pathlib import Path

from parity.compare.alignment import Alignment
from parity.compare.comparison import Comparison
from parity.compare.warnings import inspect
from parity.console import plural, short
from parity.launch.sides import Side
from parity.record.config import Perturbation, RecordConfig, TapeConfig
from parity.report.result import About, Replayed
from parity.trace.plan import plans_to_json
from parity.verify.answer import Answer
from parity.verify.runner import Recorded, Runner

DEFAULT_UPDATES, DEFAULT_GIGABYTES = 200, 8.0


class Taped:
    def __init__(self, runner: Runner, name: str, side: Side, tape: Path, undone: bool, after: int = 0) -> None:
        """The first run makes `after` updates untouched, which the tape and its trace leave out."""
        options, self.runner, self.tape = runner.rules.replay, runner, tape
        self.after, steps = after, runner.rules.max_steps and runner.rules.max_steps - after
        self.limit = min(filter(None, (options.replay_updates, steps)), default=DEFAULT_UPDATES)
        size = int((options.replay_size or DEFAULT_GIGABYTES) * 1e9)
        config = replace(self.config(name), max_steps=self.limit, tape=TapeConfig(str(tape), size, begin_after=after))
        self.first = runner.record(name, side, config, purpose=", onto the tape", undone=undone)
        run = inspect(self.first.trace).run
        self.stopped = run.stopped
        # One update more than a finished first run made, to see whether the second would go on.
        self.steps = run.updates if run.stopped else run.updates + 1

    def config(self, name: str) -> RecordConfig:
        """What every run starts from."""
        return replace(self.runner.config, for_replay=True)

    def watch(self, name: str, side: Side, undone: bool) -> Recorded:
        """What the second run would have used, had it been left alone."""
        config = replace(self.config(f"{name}-alone"), max_steps=self.steps)
        return self.runner.record(f"{name}-alone", side, config, purpose=" on its own", undone=undone)

    def against(self, name: str, alone: Recorded) -> Answer:
        raise NotImplementedError

    def playback(
        self, name: str, alignment: Alignment, perturbation: Perturbation | None = None, after: int = 0
    ) -> RecordConfig:
        """For a run that follows the tape."""
        plan = self.tape / f"{name}.json"
        plan.touch(0o600)
        plan.write_text(plans_to_json(alignment.scripts))
        tape = TapeConfig(str(self.tape), plan=str(plan), perturbation=perturbation, begin_after=after)
        return replace(self.config(name), max_steps=self.steps, tape=tape, rerun=True)

    def answer(self, comparison: Comparison, alignment: Alignment, replayed: bool) -> Answer:
        unchecked, updates = list(alignment.unchecked), self.steps
        if self.stopped:
            bound = "--replay-size" if updates < self.limit else "--replay-updates"
            unchecked.insert(0, f"everything after {plural(updates, 'update')}, the run's length included ({bound})")
        faults = {found.cause for found in comparison.findings}
        neutralised = [entry for cause, entry in alignment.neutralised.items() if replayed and cause not in faults]
        options = self.runner.rules.replay
        about = About(Replayed(neutralised, unchecked, options.replay or options.equivalent))
        if self.runner.rules.replay.keep_tape:
            about.tape = str(self.tape)
            comparison.remarks.append(f"The tape in {short(self.tape)} holds real data and weights.")
        return Answer(comparison, about)
