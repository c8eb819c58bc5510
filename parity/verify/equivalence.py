"""Equivalence: give the second run the first one's weights and examples, and then both again, slightly perturbed."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from parity.compare import modes
from parity.compare.context import ReplayPlan
from parity.compare.engine import compare
from parity.compare.evidence import Who
from parity.compare.noise_floor import NoiseFloor, in_low_precision, starting_values
from parity.compare.outcome import Outcome, Reach
from parity.compare.planning.resharding import ReshardingPlanner
from parity.compare.runs import Run
from parity.console import plural
from parity.record.config import Perturbation, RecordConfig
from parity.report.sensitivity import sensitivity
from parity.verify.answer import Answer
from parity.verify.runner import Recorded
from parity.verify.taped import Taped

_PERTURBATION = {False: 2.0**-13, True: 2.0**-6}
"""Enough to change the rounding, in full precision and in low."""
_MOST_PAIRS = 4


class Equivalence(Taped):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._perturbed: dict[tuple[int, bool], Recorded] = {}
        """The first run again, by the seed and size of the perturbation. Bisection uses each many times."""

    def config(self, name: str) -> RecordConfig:
        """With dropout off, no run is the user's own, so all are reruns."""
        self._measures(name).mkdir(0o700, exist_ok=True)
        return replace(super().config(name), measures=str(self._measures(name)), rerun=True, layers_at=None)

    def _measures(self, name: str) -> Path:
        return self.tape / f"measures-{name}"

    def _survey(self, alone: Recorded) -> tuple[ReshardingPlanner, Outcome]:
        mine, theirs = (starting_values(self._measures(run.name)) for run in (self.first, alone))
        planner, mode = ReshardingPlanner((mine, theirs)), modes.equivalent(NoiseFloor(), offset=self.after)
        allowed = self.runner.rules.replay.allowances
        return planner, compare(self.first.trace, alone.trace, mode, watchers=[planner], allowances=allowed)

    def _follow(self, name: str, run: Recorded, plan: ReplayPlan, seed: int = 0, low: bool = False) -> Recorded:
        assert run.side
        perturbation = Perturbation(seed, _PERTURBATION[low]) if seed else None
        config = self.playback(name, plan, perturbation, self.after if run is self.first else 0)
        weights = "slightly moved weights" if seed else f"the weights and examples of {self.first.trace.manifest.label}"
        return self.runner.record(name, run.side, config, purpose=f" on {weights}")

    def _first_again(self, seed: int, low: bool) -> Recorded:
        if (seed, low) not in self._perturbed:
            plan = self._survey(self.first)[0].plan
            for each in plan.ranks.values():
                each.copies = True
            name = f"{self.first.name}-moved-{len(self._perturbed) + 1}"
            self._perturbed[seed, low] = self._follow(name, self.first, plan, seed, low)
        return self._perturbed[seed, low]

    def against(self, name: str, alone: Recorded) -> Answer:
        planner, plain = self._survey(alone)
        if not plain.complete or not planner.updates:
            return Answer(plain)
        plan = planner.plan
        if plan.obstacle:
            known = planner.first_finding or plain.findings[:1]
            plain.doubt(f"The runs cannot be paired: {plan.obstacle}.", instead=known)
            return self.obstructed(plain, plan)
        given = self._follow(name, alone, plan)
        plan.checks = self.checks(name)
        pairs, low = [(self.first, given)], in_low_precision(self._measures(self.first.name), self._measures(name))
        while True:
            floor = NoiseFloor.measure(
                planner, [(self._measures(a.name), self._measures(b.name)) for a, b in pairs], low
            )
            mode = modes.equivalent(floor, plan, self.after)
            outcome = compare(self.first.trace, given.trace, mode, allowances=plain.allowances, by_themselves=plain)
            perturbed = (each for pair in pairs[1:] for each in zip(pair, outcome.sides, strict=True))
            short = [doubt for run, who in perturbed if (doubt := _fell_short(run, who, planner))]
            if short or not outcome.complete or not _wants_more(outcome, floor, planner, len(pairs)):
                break
            seed = len(pairs)
            pairs.append((self._first_again(seed, low), self._follow(f"{name}-moved-{seed}", alone, plan, seed, low)))
        for remark in (remark for pair in pairs for run in pair for remark in run.remarks):
            outcome.note(remark)
        for doubt in short:
            outcome.doubt(doubt)
        _tell_reach(outcome, floor, planner, vouched=outcome.complete and not short)
        answer = self.answer(outcome)
        answer.about.sharpness = sensitivity(outcome, floor)
        return answer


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


def _tell_reach(outcome: Outcome, floor: NoiseFloor, planner: ReshardingPlanner, vouched: bool) -> None:
    """What the scores could not judge."""
    given = [number for number, each in planner.updates.items() if each.same_examples and number in floor.updates]
    missed, unseen = len(given) - len(outcome.covered.scored), []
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
    stepped = {
        tensor for each in floor.updates.values() if "step" in each.moments for tensor in each.moments["step"].tensors
    }
    if any(planner.ids[0][number] in stepped for number in planner.halves):
        unseen.append("steps that are lost to rounding, in weights that are kept in half precision")
    for what in (*unseen, "evaluation, saved files and reported metrics"):
        outcome.leave(what, Reach.REPLAY)
