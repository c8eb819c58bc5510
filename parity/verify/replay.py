"""Replay: tape the first run, watch the second on its own, then run the second again on the first one's state."""

from dataclasses import replace

from parity.compare import modes
from parity.compare.causes import text
from parity.compare.comparators import Comparator
from parity.compare.context import ReplayPlan
from parity.compare.engine import compare
from parity.compare.evidence import Who
from parity.compare.outcome import Obstructed, Outcome
from parity.compare.planning.replay import ReplayPlanner
from parity.record.config import RecordConfig
from parity.report.result import About, Replayed
from parity.verify.answer import Answer
from parity.verify.noise import Control, Judge, over_the_noise, stands_out
from parity.verify.reruns import locator, name_the_layer, repeat, run_again, unproven, unsteady_operator
from parity.verify.runner import Recorded
from parity.verify.taped import Taped

_SAME_RANKS = "replay needs two runs that train on the same ranks"
_MAY_BE_NOISE = 0.02
"""The first run is asked to repeat itself too only for a gap under this, which is a few last places of bfloat16."""


def _replayed(
    plan: ReplayPlan, comparator: Comparator, limit: int | None = None, neutralises: bool = True
) -> modes.Mode:
    """Only this mode sees the gradients as backward left them. Those at the step are the tape's."""
    mode = modes.replayed(plan, comparator.tolerance, neutralises)
    return replace(mode, comparator=comparator, pairing=replace(mode.pairing, limit=limit))


class Replay(Taped):
    def against(self, name: str, alone: Recorded) -> Answer:
        answer = self._against(name, alone, ReplayPlanner())
        if any(each.by_inline_batches for each in answer.outcome.events(Obstructed)):
            # The random state alone did not bring the same batches.
            return self._against(f"{name}-swapped", alone, ReplayPlanner(swaps=True))
        return answer

    def _against(self, name: str, alone: Recorded, planner: ReplayPlanner) -> Answer:
        rules, first, plan = self.runner.rules, self.first, planner.plan
        allowed = rules.replay.allowances
        plain = compare(first.trace, alone.trace, modes.plain(rules.tolerance), watchers=[planner], allowances=allowed)
        other_ranks = first.trace.ranks.keys() != alone.trace.ranks.keys() or any(
            each.cause == "topology" and each.pattern != "setup" for each in plain.findings
        )
        if not plain.complete or not all(run.updates for run in plain.runs) or other_ranks:
            if plain.passed:  # Only by what was allowed.
                plain.doubt(f"Nothing was checked: {_SAME_RANKS}.")
            return Answer(plain, About(Replayed([], [f"everything after this, since {_SAME_RANKS}"])))
        if plan.obstacle:
            plain.doubt(f"Replay is not possible: {plan.obstacle}.", instead=planner.first_finding)
            return self.obstructed(plain, plan)
        assert alone.side
        config = self.playback(name, alone.side, plan)
        purpose = f" on {plain.sides[0]}'s weights, batches and random state"
        replayed = self.runner.record(name, alone.side, config, purpose=purpose)
        plan.checks = self.checks(name)

        def judge(comparator: Comparator, limit: int | None = None) -> Outcome:
            mode = _replayed(plan, comparator, limit, rules.replay.replay)
            outcome = compare(first.trace, replayed.trace, mode, allowances=allowed, by_themselves=plain)
            for remark in replayed.remarks:
                outcome.note(remark)
            return outcome

        controls = [Control(self.runner, replayed, config, _replayed(ReplayPlan(plan.ranks), Comparator()))]
        outcome, noisy = self._look_closer(judge(Comparator(rules.tolerance)), judge, controls)
        self._locate(outcome, replayed, config, noisy)
        return self.answer(outcome)

    def _on_its_own_tape(self, name: str) -> Control:
        itself = ReplayPlanner(swaps=True)
        compare(self.first.trace, self.first.trace, watchers=[itself])
        config, mode = (
            self.playback(name, self._side, itself.plan),
            _replayed(ReplayPlan(itself.plan.ranks), Comparator()),
        )
        return Control(self.runner, self.first, config, mode)

    def _look_closer(self, outcome: Outcome, judge: Judge, controls: list[Control]) -> tuple[Outcome, bool]:
        """Where only numbers differ, replay once more. Also returns whether a side gives others from the same state."""
        runner, (own,), findings = self.runner, controls, outcome.findings
        numeric = [each for each in findings if each.distance is not None and each.cause != "evaluation"]
        if not numeric or outcome.verdict != "diverged" or own.first.side is None:
            return outcome, False
        seen, config, replayed = numeric[0], own.config, own.first
        if not any(each.after_training or each.cause == "saved-weights" for each in numeric):  # Those follow a step.
            config = replace(config, max_steps=numeric[-1].update, layers_at=seen.update)
        again = run_again(runner, outcome, f"{replayed.name}-again", replayed, config, " on the same state again")
        exact = Comparator(runner.rules.tolerance)
        repeats = [
            repeat(runner, replayed, again, each, 0, True, replace(own.mode, comparator=exact)) for each in numeric
        ]
        unsteady, noisy = next((each.unsteady for each in repeats if each.unsteady), None), own
        controls.append(self._on_its_own_tape(f"{replayed.name}-first"))
        if not unsteady and (small := [each for each in numeric if (each.distance or 0) < _MAY_BE_NOISE]):
            noisy, again_too = controls[1], controls[1].start()
            mode = replace(noisy.mode, comparator=exact)
            unsteady = repeat(runner, self.first, again_too, small[-1], numbers_only=True, mode=mode).unsteady
        if not unsteady:
            if not repeats[0].moot and seen.cause in ("forward", "gradient") and seen.update == 1:
                name_the_layer(outcome, seen.cause, self.first.trace, again.trace)
            return outcome, False
        side = Who(noisy.first.trace.manifest.label)
        controls += [replace(each, again=None) for each in controls]  # One sample of each might understate it.
        if (over := over_the_noise(judge, controls, grows=False)[0]).verdict == "diverged":
            stands_out(over, unsteady, side)
            return over, True
        noise = unproven(seen, "same-state", side)
        noise = noise.but(subject=seen.shown_subject, rows=seen.shown_rows, alternatives=seen.alternatives)
        reason = text(noise)
        with outcome.explaining():
            noise = noise.explained(unsteady_operator(runner, noisy.first, noisy.config, unsteady))
        others = [each for each in findings if each is seen or each not in numeric]
        outcome.doubt(reason, instead=[noise if each is seen else each for each in others])
        return outcome, True

    def _locate(self, outcome: Outcome, replayed: Recorded, config: RecordConfig, noisy: bool) -> None:
        """The first run need not be seeded, so it follows its own tape for this. Noise would be the first to differ."""
        runner, first = self.runner, self.first
        findings = [each for each in outcome.findings if not (noisy and each.cause == "gradient")]
        with locator(findings if outcome.verdict == "diverged" else [], runner.out) as where:
            if not (where.findings and first.side and replayed.side):
                return
            steps = min(self.steps, where.last_update)
            traces = []
            for side, (run, own) in enumerate(
                ((first, self._on_its_own_tape(f"{replayed.name}-first").config), (replayed, config))
            ):
                name = f"{replayed.name}-operations-{side + 1}"
                own = replace(own, max_steps=steps, operations=where.config(side))
                traces.append(run_again(runner, outcome, name, run, own, " for its operations").trace)
            if not compare(first.trace, traces[0], modes.plain(limit=steps)).findings:
                where.read(outcome)
