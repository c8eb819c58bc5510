"""A first run, with the tape that replay and equivalence give to others."""

from dataclasses import replace
from pathlib import Path

from parity.compare.context import ReplayPlan
from parity.compare.outcome import Neutralised, NotCovered, Outcome, Reach
from parity.compare.runs import Run
from parity.console import plural, short
from parity.launch.sides import Side
from parity.record.config import Perturbation, RecordConfig, TapeConfig
from parity.report.result import About, Replayed
from parity.trace.checks import Check, read_checks
from parity.trace.plan import plans_to_json
from parity.verify.answer import Answer
from parity.verify.runner import Recorded, Runner

DEFAULT_UPDATES, DEFAULT_GIGABYTES = 200, 8.0


class Taped:
    tapes_steps = True
    """Whether each update's gradients and weights go onto the tape."""

    def __init__(self, runner: Runner, name: str, side: Side, tape: Path, throwaway: bool, after: int = 0) -> None:
        """The first run makes `after` updates untouched, which the tape and its trace leave out."""
        self.runner, self.root, self.tape, self._side, self._throwaway = runner, tape, tape, side, throwaway
        self.after, steps = after, runner.rules.max_steps and runner.rules.max_steps - after
        self.limit = min(filter(None, (runner.rules.replay.replay_updates, steps)), default=DEFAULT_UPDATES)
        self._tape(name)

    def _tape(self, name: str) -> None:
        size = int((self.runner.rules.replay.replay_size or DEFAULT_GIGABYTES) * 1e9)
        tape = TapeConfig(str(self.tape), size, steps=self.tapes_steps, begin_after=self.after)
        config = replace(self.config(name, self._side), max_steps=self.limit, tape=tape)
        self.first = self.runner.record(
            name, self._side, config, purpose=", keeping its weights and batches", throwaway=self._throwaway
        )
        run = Run(self.first.trace).read_to_the_end()
        self.stopped = run.stopped
        # One update more than a finished first run made, to see whether the second would go on.
        self.steps = run.updates if run.stopped or any(end.cut for end in run.ends) else run.updates + 1

    def tape_again(self, name: str) -> None:
        self.tape = self.root / name
        self.tape.mkdir(0o700)
        self._tape(name)

    def config(self, name: str, side: Side) -> RecordConfig:
        """What every run starts from."""
        return replace(self.runner.config, for_replay=True)

    def watch(self, name: str, side: Side, throwaway: bool) -> Recorded:
        """What the second run would have used, had it been left alone."""
        config = replace(self.config(f"{name}-alone", side), max_steps=self.steps)
        return self.runner.record(f"{name}-alone", side, config, purpose=" on its own", throwaway=throwaway)

    def judge(self, name: str, side: Side, throwaway: bool) -> tuple[Answer, Recorded]:
        """Also returns the side as it ran by itself."""
        alone = self.watch(name, side, throwaway)
        return self.against(name, alone), alone

    def against(self, name: str, alone: Recorded) -> Answer:
        raise NotImplementedError

    def _plan_file(self, name: str) -> Path:
        return self.tape / f"{name}.json"

    def checks(self, name: str) -> list[Check]:
        """What the run of that name found of its own values, as it followed the tape."""
        return read_checks(str(self._plan_file(name)))

    def playback(
        self, name: str, side: Side, plan: ReplayPlan, perturbation: Perturbation | None = None, after: int = 0
    ) -> RecordConfig:
        """For a run that follows the tape."""
        file = self._plan_file(name)
        file.touch(0o600)
        file.write_text(plans_to_json(plan.ranks))
        tape = TapeConfig(str(self.tape), plan=str(file), perturbation=perturbation, begin_after=after)
        return replace(self.config(name, side), max_steps=self.steps, tape=tape, rerun=True)

    def obstructed(self, outcome: Outcome, plan: ReplayPlan) -> Answer:
        """For the runs as they went by themselves, where the second cannot follow the first."""
        outcome.obstruct(plan.obstacle or "")
        for what in plan.not_covered:
            outcome.leave(what, Reach.REPLAY)
        return self.answer(outcome)

    def answer(self, outcome: Outcome) -> Answer:
        options = self.runner.rules.replay
        if self.stopped:
            bound = "--replay-size" if self.steps < self.limit else "--replay-updates"
            what = f"everything after {plural(self.steps, 'update')}, the run's length included ({bound})"
            outcome.leave(what, Reach.TAPE)
        if options.keep_tape:
            outcome.note(f"The tape in {short(self.root)} holds real data and weights.")
        unseen = sorted(outcome.events(NotCovered), key=lambda each: each.reach)
        neutralises, faults = options.replay or options.equivalent, {each.cause for each in outcome.findings}
        neutralised = [each for each in outcome.events(Neutralised) if neutralises and each.cause not in faults]
        replayed = Replayed(neutralised, [each.what for each in unseen if each.reach <= Reach.REPLAY], neutralises)
        return Answer(outcome, About(replayed, tape=str(self.root) if options.keep_tape else None))
