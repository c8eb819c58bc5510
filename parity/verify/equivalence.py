"""Equivalence: deal the first run's weights and examples to the second, and then to both again, slightly moved."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from parity.compare.alignment import Alignment
from parity.compare.comparison import Comparison
from parity.compare.depth import EveryCause
from parity.compare.engine import compare
from parity.compare.equivalence.dealer import Dealer
from parity.compare.equivalence.scores import is_coarse, measure_floor, starting_values
from parity.compare.evidence import Who
from parity.compare.floor import BORDERLINE, LIMIT, Floor
from parity.compare.pairing.ranks import GlobalBatch
from parity.compare.warnings import inspect
from parity.console import plural
from parity.launch.sides import Side
from parity.record.config import Perturbation, RecordConfig
from parity.report.sharpness import sharpness
from parity.verify.answer import Answer
from parity.verify.runner import Recorded
from parity.verify.taped import Taped

_MOVE = {False: 2.0**-13, True: 2.0**-6}
"""Enough to change the rounding, in full precision and in half."""
_MOST_PAIRS = 4


class Equivalence(Taped):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._moved: dict[tuple[int, bool], Recorded] = {}
        """The first run again, by the seed and size of the move. Bisection uses each many times."""

    def config(self, name: str) -> RecordConfig:
        """With dropout off, no run is the user's own, so all are undone."""
        self._measures(name).mkdir(0o700, exist_ok=True)
        return replace(super().config(name), measures=str(self._measures(name)), rerun=True, layers_at=None)

    def _measures(self, name: str) -> Path:
        return self.tape / f"measures-{name}"

    def _survey(self, alone: Recorded) -> tuple[Dealer, Comparison]:
        dealer = Dealer((starting_values(self._measures(self.first.name)), starting_values(self._measures(alone.name))))
        return dealer, compare(
            self.first.trace,
            alone.trace,
            Floor(),
            GlobalBatch(),
            EveryCause(),
            watchers=[dealer],
            allowances=self.runner.rules.replay.allowances,
        )

    def _follow(self, name: str, side: Side | None, alignment: Alignment, seed: int, coarse: bool) -> Recorded:
        assert side
        after = self.after if side is self.first.side else 0
        move = Perturbation(seed, _MOVE[coarse]) if seed else None
        purpose = (
            " on slightly moved weights"
            if seed
            else f" on the weights and examples of {self.first.trace.manifest.label}"
        )
        return self.runner.record(name, side, self.playback(name, alignment, move, after), purpose=purpose)

    def _first_again(self, seed: int, coarse: bool) -> Recorded:
        if (seed, coarse) not in self._moved:
            alignment = self._survey(self.first)[0].alignment
            for script in alignment.scripts.values():
                script.copies = True
            name = f"{self.first.name}-moved-{len(self._moved) + 1}"
            self._moved[seed, coarse] = self._follow(name, self.first.side, alignment, seed, coarse)
        return self._moved[seed, coarse]

    def against(self, name: str, alone: Recorded) -> Answer:
        dealer, plain = self._survey(alone)
        if plain.problems or not dealer.updates:
            return Answer(plain)
        alignment = dealer.alignment
        if alignment.obstacle:
            plain.context.findings = alignment.findings[:1] or plain.context.findings[:1]
            plain.doubts = [f"The runs cannot be paired: {alignment.obstacle}."]
            return self.answer(plain, alignment, replayed=False)
        dealt = self._follow(name, alone.side, alignment, 0, False)
        pairs, coarse = [(self.first, dealt)], is_coarse(self._measures(self.first.name), self._measures(name))
        while True:
            folders = [(self._measures(a.name), self._measures(b.name)) for a, b in pairs]
            floor = measure_floor(dealer, folders, coarse)
            comparison = compare(
                self.first.trace,
                dealt.trace,
                floor,
                GlobalBatch(deepcopy(alignment)),
                EveryCause(),
                allowances=plain.context.allowances,
            )
            moved = (each for pair in pairs[1:] for each in zip(pair, comparison.context.sides, strict=True))
            comparison.doubts = [doubt for run, who in moved if (doubt := _fell_short(run, who, dealer))]
            if comparison.problems or comparison.doubts or not _wants_more(comparison, dealer, len(pairs)):
                break
            seed = len(pairs)
            again = self._first_again(seed, coarse)
            pairs.append((again, self._follow(f"{name}-moved-{seed}", alone.side, alignment, seed, coarse)))
        comparison.remarks += dict.fromkeys(remark for pair in pairs for run in pair for remark in run.remarks)
        comparison.warnings = plain.warnings  # These are about each script as it runs by itself.
        return self._finish(comparison, dealer)

    def _finish(self, comparison: Comparison, dealer: Dealer) -> Answer:
        alignment, floor = comparison.context.alignment, comparison.context.floor
        assert alignment and floor
        dealt = [number for number, each in dealer.updates.items() if each.same_examples and number in floor.updates]
        missed = len(dealt) - len(floor.compared)
        if alignment.obstacle and comparison.findings:
            alignment.leave(f"the gradients, since {alignment.obstacle}")
        elif alignment.obstacle:
            comparison.doubts.append(f"The runs cannot be paired: {alignment.obstacle}.")
        elif comparison.doubts or comparison.problems:
            pass
        elif not comparison.findings and (not floor.compared or missed > len(dealt) / 2):
            comparison.doubts.append(
                f"The gradients of {missed} of {plural(len(dealt), 'update')} could not be judged: they overflowed, "
                "or vary so much from run to run that any fault would hide."
            )
        elif missed:
            alignment.leave(f"{plural(missed, 'update')} whose gradients overflowed, or vary too much to be judged")
        if any(each.skipped[0] != each.skipped[1] for each in dealer.updates.values()):
            alignment.leave("the optimizers' steps, once only one run has skipped one")
        if dealer.halves & {
            n for update in floor.updates.values() if "step" in update.stages for n in update.stages["step"].tensors
        }:
            alignment.leave("steps that are lost to rounding, in weights that are kept in half precision")
        alignment.leave("evaluation, saved files and reported metrics")
        answer = self.answer(comparison, alignment, replayed=True)
        answer.about.sharpness = sharpness(comparison)
        return answer


def _fell_short(run: Recorded, who: Who, dealer: Dealer) -> str | None:
    """Why a run on moved weights cannot serve."""
    found = inspect(run.trace, who.label).run
    if problem := found.problem():
        return f"On slightly moved weights, {found.tell(problem)}"
    if found.updates < len(dealer.updates):
        return f"On slightly moved weights, {found.label} ended after {plural(found.updates, 'update')}."
    return None


def _wants_more(comparison: Comparison, dealer: Dealer, pairs: int) -> bool:
    """A second pair of runs for any gap at all, a third for a borderline one, and up to four for one that is brief."""
    context = comparison.context
    assert context.floor and context.alignment
    if pairs == 1:
        return (
            context.inexact
            and not context.alignment.obstacle
            and any(each.same_examples for each in dealer.updates.values())
        )
    highest: dict[str, float] = {}
    for update in context.floor.updates.values():
        for stage, scores in update.stages.items():
            highest[stage] = max(highest.get(stage, 0.0), scores.highest)
    borderline = any(LIMIT < score < BORDERLINE for score in highest.values())
    return (pairs == 2 and borderline) or (pairs < _MOST_PAIRS and context.floor.begins_briefly)
