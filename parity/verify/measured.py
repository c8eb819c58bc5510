"""The starts that `--equivalent` measures: widened ones that go freely, or ones on taped weights for a noise floor."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from parity.compare import modes
from parity.compare.comparators import Scoring
from parity.compare.context import ReplayPlan
from parity.compare.counterparts import Counterparts, Slices
from parity.compare.engine import compare
from parity.compare.evidence import Who
from parity.compare.free_running import FreeRunning
from parity.compare.noise_floor import NoiseFloor, in_low_precision
from parity.compare.outcome import Outcome, Reach
from parity.compare.planning.resharding import ReshardingPlanner
from parity.compare.precision import RealStart
from parity.compare.runs import Run
from parity.compare.scoring import starting_values
from parity.compare.stages.evaluation import evaluates_alike
from parity.console import plural
from parity.launch.sides import Side
from parity.record.config import Perturbation, RecordConfig, ValuesConfig
from parity.report.sensitivity import sensitivity
from parity.trace.format import REAL_UPDATES
from parity.trace.measures import read_measures
from parity.trace.values import Observed
from parity.verify.answer import Answer
from parity.verify.by_outputs import ByOutputs
from parity.verify.following import locate_findings, observe, vouched
from parity.verify.reruns import locator
from parity.verify.runner import Recorded
from parity.verify.taped import Taped

_PERTURBATION = {False: 2.0**-13, True: 2.0**-6}
"""Enough to change the rounding, in full precision and in low."""
_MOST_PAIRS = 4


@dataclass
class Judged:
    """An answer, and what it stands on."""

    answer: Answer
    second: Recorded
    plan: ReplayPlan | None = None
    counterparts: Counterparts | None = None
    free_running: FreeRunning | None = None

    @property
    def outcome(self) -> Outcome:
        return self.answer.outcome


class Measured(Taped):
    def __init__(self, *args: Any, widens: bool = True) -> None:
        self.widens = widens
        self._slices: dict[int, Slices] = {}
        """By the side's id: its plain tensors that are taken for slices of the other's."""
        super().__init__(*args)

    def config(self, name: str, side: Side) -> RecordConfig:
        """With dropout off, no run is the user's own, so all are reruns."""
        self._measures(name).mkdir(0o700, exist_ok=True)
        own: dict[str, Any] = {"widen": "float32" if self.widens else None, "slices": self._slices.get(id(side), {})}
        return replace(
            super().config(name, side), measures=str(self._measures(name)), rerun=True, layers_at=None, **own
        )

    def _measures(self, name: str) -> Path:
        return self.root / f"measures-{name}"

    def _survey(self, alone: Recorded) -> tuple[ReshardingPlanner, Outcome]:
        counterparts, runs = Counterparts(self.first.trace, alone.trace), (self.first, alone)
        starts = list(map(starting_values, (self._measures(run.name) for run in runs), counterparts.sides))
        planner = ReshardingPlanner(counterparts, starts, self.widens)
        mode, allowed = modes.equivalent(Scoring(), None, self.after, counterparts), self.runner.rules.replay.allowances
        return planner, compare(self.first.trace, alone.trace, mode, watchers=[planner], allowances=allowed)

    def _own_plan(self) -> ReplayPlan:
        """For the first run to follow its own tape."""
        plan = self._survey(self.first)[0].plan
        for each in plan.ranks.values():
            each.copies = True
        return plan

    def _follow(self, name: str, run: Recorded, plan: ReplayPlan, perturbation: Perturbation | None = None) -> Recorded:
        assert run.side
        config = self.playback(name, run.side, plan, perturbation, self.after if run is self.first else 0)
        given = (
            "slightly moved weights"
            if perturbation
            else f"the weights and examples of {self.first.trace.manifest.label}"
        )
        return self.runner.record(name, run.side, config, purpose=f" on {given}")

    def _give(self, name: str, alone: Recorded, plan: ReplayPlan) -> Recorded:
        given = self._follow(name, alone, plan)
        plan.checks, plan.random_evaluation = self.checks(name), not evaluates_alike(alone.trace, given.trace)
        return given

    def _compare(
        self, second: Recorded, comparator: Scoring, plan: ReplayPlan, planner: ReshardingPlanner, plain: Outcome
    ) -> Outcome:
        mode = modes.equivalent(comparator, plan, self.after, planner.counterparts, self.widens)
        outcome = compare(self.first.trace, second.trace, mode, allowances=plain.allowances, by_themselves=plain)
        if self.widens:  # Even the same bits in float64 say nothing of those in the real types.
            outcome.agreement = "equivalent"
        for remark in (*self.first.remarks, *second.remarks):
            outcome.note(remark)
        return outcome

    def _scored(self, outcome: Outcome, comparator: Scoring, planner: ReshardingPlanner, vouched: bool) -> Answer:
        _tell_reach(outcome, comparator, planner, vouched)
        if not self.widens:
            outcome.leave("evaluation, saved files and reported metrics", Reach.REPLAY)
        answer = self.answer(outcome)
        answer.about.sharpness = sensitivity(outcome, comparator, self.widens)
        return answer

    def _unpaired(self, alone: Recorded, planner: ReshardingPlanner, plain: Outcome) -> Judged | None:
        if not plain.complete or not planner.updates:
            return Judged(Answer(plain), alone)
        if planner.plan.obstacle:
            known = planner.first_finding or plain.findings[:1]
            plain.doubt(f"The runs cannot be paired: {planner.plan.obstacle}.", instead=known)
            return Judged(self.obstructed(plain, planner.plan), alone)
        return None

    def _judge(self, name: str, alone: Recorded) -> Judged:
        raise NotImplementedError

    def settle(self, name: str, alone: Recorded) -> Judged:
        """Where a script cuts tensors by hand, nothing says which rank has which slice, so each usual way is tried."""
        assert self.first.side and alone.side
        counterparts, sides = Counterparts(self.first.trace, alone.trace), (self.first.side, alone.side)
        if not (counterparts.slices(0, False) or counterparts.slices(1, False)):
            return self._judge(name, alone)
        for interleaved, way in enumerate(("sliced", "interleaved")):
            mine, theirs = (counterparts.slices(side, bool(interleaved)) for side in (0, 1))
            self._slices[id(sides[1])] = theirs
            if mine:
                self._slices[id(sides[0])] = mine
                self.tape_again(f"{name}-first-{way}")
            again = self.watch(f"{name}-{way}", sides[1], True) if theirs else alone
            judged = self._judge(f"{name}-{way}", again)
            if judged.outcome.passed or (judged.plan and not judged.plan.redrawn):
                return judged
        judged.outcome.doubt(
            "The runs cannot be paired: tensors are cut by hand, and start from other values, so it is not known "
            "which rank holds which slice. Cut them from one seeded whole.",
            instead=[],
        )
        return judged

    def located(self, name: str, judged: Judged) -> Answer:
        """With the line of each finding: by following values in a pass, and elsewhere by who wrote what differs."""
        outcome = judged.outcome

        def again(number: int, update: int) -> tuple[str, Side, RecordConfig]:
            run, plan = (judged.second, judged.plan) if number else (self.first, self._own_plan())
            assert run.side and plan
            own = f"{name}-again-{self.runner.runs}"
            return own, run.side, replace(self.playback(own, run.side, plan), max_steps=update, finish=False)

        def start(number: int, update: int, values: ValuesConfig) -> Observed:
            own, side, config = again(number, update)
            return observe(self.runner, own, side, replace(config, values=values), f" again, up to update {update}")[1]

        if not judged.plan or self.after or outcome.verdict != "diverged":
            return judged.answer
        locate_findings(outcome, start, self.widens)
        # A shard has other values than the whole, and in the real types rounding hides which values are the same.
        comparable = self.widens and not any(run.layout.sharded or run.layout.model_parallel for run in outcome.runs)
        findings = [each for each in outcome.findings if comparable and not each.shown_lines]
        with outcome.explaining(), locator(findings, self.runner.out) as where:
            for number in (0, 1) if where.findings else ():
                own, side, config = again(number, min(self.steps, where.last_update))
                self.runner.record(own, side, replace(config, operations=where.config(number)), purpose=" again")
            where.read(outcome, exact=False)
        return judged.answer

    def against(self, name: str, alone: Recorded) -> Answer:
        return self.located(name, self.settle(name, alone))


class Widened(Measured):
    """The tape has only starting weights and batches."""

    tapes_steps = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._reals: dict[str, Recorded] = {}

    def _freely(self, second: Recorded, plan: ReplayPlan, planner: ReshardingPlanner, plain: Outcome) -> Judged:
        folders = self._measures(self.first.name), self._measures(second.name)
        free = FreeRunning.measure(planner, folders, reshards=plan is planner.plan)
        outcome = self._compare(second, free, plan, planner, plain)
        answer = self._scored(outcome, free, planner, vouched=outcome.complete and not free.parted)
        return Judged(answer, second, plan, planner.counterparts, free)

    def _judge(self, name: str, alone: Recorded) -> Judged:
        """A second run that agrees by itself need be given nothing. Only on the tape are moving averages compared."""
        planner, plain = self._survey(alone)
        copies = any(rank.copies for ranks in read_measures(self._measures(self.first.name)) for rank in ranks)
        if plain.complete and planner.updates and (planner.plan.obstacle or not copies):
            judged = self._freely(alone, planner.plan.only_the_weights(), planner, plain)
            if judged.outcome.passed and judged.free_running and not judged.free_running.parted:
                if copies:
                    judged.outcome.leave(
                        "moving averages and other copies of the weights, beyond their use", Reach.REPLAY
                    )
                return judged
        return self._unpaired(alone, planner, plain) or self._freely(
            self._give(name, alone, planner.plan), planner.plan, planner, plain
        )

    def by_outputs(self, name: str, alone: Recorded) -> Answer | None:
        """For runs whose parameters cannot be paired."""

        def start(number: int, update: int, values: ValuesConfig, widened: bool) -> Observed:
            side, again = (self.first, alone)[number].side, f"{name}-values-{self.runner.runs}"
            assert side
            config = replace(self.config(again, side), max_steps=update, finish=False, values=values)
            purpose = " again" if widened else " in its real types"
            return observe(self.runner, again, side, config if widened else replace(config, widen=None), purpose)[1]

        outcome = vouched(self.first, alone)
        if outcome.reason or outcome.runs[0].updates != outcome.runs[1].updates:
            return None
        outcome.leave("dropout, saved files and reported metrics", Reach.REPLAY)
        answered = ByOutputs(outcome, start, self.steps).judge()
        return Answer(outcome, replace(self.answer(outcome).about, comparator="widened")) if answered else None

    def _real(self, name: str, run: Recorded, plan: ReplayPlan) -> Recorded:
        assert run.side
        config = self.playback(name, run.side, plan)
        config = replace(config, widen=None, max_steps=min(self.steps, REAL_UPDATES), finish=False)
        return self.runner.record(name, run.side, config, purpose=" in its real types")

    def real_updates(self, name: str, run: Recorded, most: int) -> int:
        """How many that side makes in its real types."""
        assert run.side
        config = replace(self.runner.config, max_steps=most, rerun=True)
        trace = self.runner.record(name, run.side, config, purpose=" in its real types").trace
        return Run(trace).read_to_the_end().updates

    def real_starts(self, name: str, judged: Judged) -> list[RealStart]:
        assert judged.plan and judged.counterparts
        first = self.first
        if first.name not in self._reals:
            self._reals[first.name] = self._real(f"{first.name}-real", first, self._own_plan())
        if name not in self._reals:
            self._reals[name] = self._real(f"{name}-real", judged.second, judged.plan)
        reals = self._reals[first.name], self._reals[name]
        return [
            RealStart.measure((real.trace, wide.trace), (self._measures(real.name), self._measures(wide.name)), model)
            for real, wide, model in zip(reals, (first, judged.second), judged.counterparts.sides, strict=True)
        ]


class ByNoiseFloor(Measured):
    """The second run is given the first one's weights at every update, and then both run on slightly moved ones."""

    def __init__(self, *args: Any, widens: bool = False) -> None:
        super().__init__(*args, widens=widens)
        self._perturbed: dict[tuple[str, Perturbation], Recorded] = {}
        """The first run again. Bisection uses each many times."""

    def _first_again(self, perturbation: Perturbation) -> Recorded:
        key = self.first.name, perturbation
        if key not in self._perturbed:
            name = f"{self.first.name}-moved-{len(self._perturbed) + 1}"
            self._perturbed[key] = self._follow(name, self.first, self._own_plan(), perturbation)
        return self._perturbed[key]

    def _judge(self, name: str, alone: Recorded) -> Judged:
        planner, plain = self._survey(alone)
        if unpaired := self._unpaired(alone, planner, plain):
            return unpaired
        plan = planner.plan
        pairs = [(self.first, given := self._give(name, alone, plan))]
        low = not self.widens and in_low_precision(self._measures(self.first.name), self._measures(name))
        while True:
            folders = [(self._measures(a.name), self._measures(b.name)) for a, b in pairs]
            floor = NoiseFloor.measure(planner, folders, low)
            outcome = self._compare(given, floor, plan, planner, plain)
            perturbed = (each for pair in pairs[1:] for each in zip(pair, outcome.sides, strict=True))
            short = [doubt for run, who in perturbed if (doubt := _fell_short(run, who, planner))]
            if short or not outcome.complete or not _wants_more(outcome, floor, planner, len(pairs)):
                break
            moved = Perturbation(len(pairs), _PERTURBATION[low])
            pairs.append((self._first_again(moved), self._follow(f"{name}-moved-{moved.seed}", alone, plan, moved)))
        for doubt in short:
            outcome.doubt(doubt)
        return Judged(self._scored(outcome, floor, planner, outcome.complete and not short), given, plan)


def _fell_short(recorded: Recorded, who: Who, planner: ReshardingPlanner) -> str | None:
    """Why a run on perturbed weights cannot serve."""
    run = Run(recorded.trace, who.label).read_to_the_end()
    if problem := run.problem():
        return f"On slightly moved weights, {run.tell(problem)}"
    if run.updates < len(planner.updates):
        return f"On slightly moved weights, {run.label} ended after {plural(run.updates, 'update')}."
    return None


def _wants_more(outcome: Outcome, floor: NoiseFloor, planner: ReshardingPlanner, pairs: int) -> bool:
    """A second pair of runs for any gap at all, a third for a borderline one, and up to four for one that is brief."""
    if pairs == 1:
        same_examples = any(each.same_examples for each in planner.updates.values())
        return outcome.agreement != "identical" and not outcome.obstacle and same_examples
    return (pairs == 2 and floor.borderline) or (pairs < _MOST_PAIRS and floor.begins_briefly(outcome.covered.scored))


def _tell_reach(outcome: Outcome, comparator: Scoring, planner: ReshardingPlanner, vouched: bool) -> None:
    """What the scores could not judge."""
    given = [number for number, each in planner.updates.items() if each.same_examples and number in comparator.updates]
    missed, unseen = len({*given} - {*outcome.covered.scored}), []
    if outcome.obstacle and outcome.findings:
        unseen.append(f"the gradients, since {outcome.obstacle}")
    elif outcome.obstacle:
        outcome.doubt(f"The runs cannot be paired: {outcome.obstacle}.")
    elif vouched and not outcome.findings and (not outcome.covered.scored or missed > len(given) / 2):
        outcome.doubt(
            f"The gradients of {missed} of {plural(len(given), 'update')} could not be judged: they overflowed, "
            "or vary so much from run to run that any fault would hide."
        )
    elif vouched and missed:
        unseen.append(f"{plural(missed, 'update')} whose gradients overflowed, or vary too much to be judged")
    if any(each.skipped[0] != each.skipped[1] for each in planner.updates.values()):
        unseen.append("the optimizers' steps, once only one run has skipped one")
    steps = (each.moments["step"] for each in comparator.updates.values() if "step" in each.moments)
    halves = {planner.counterparts.sides[0].ids[place] for place in planner.counterparts.halves}
    if any(halves.intersection(each.tensors) for each in steps):
        unseen.append("steps that are lost to rounding, in weights that are kept in half precision")
    for what in unseen:
        outcome.leave(what, Reach.REPLAY)
