"""Replay: tape the first run, watch the second on its own, then run the second again on the first one's state."""

from dataclasses import replace

from parity.compare import modes
from parity.compare.causes import text
from parity.compare.engine import compare
from parity.compare.evidence import Who
from parity.compare.outcome import Obstructed, Outcome
from parity.compare.planning.replay import ReplayPlanner
from parity.record.config import RecordConfig
from parity.report.result import About, Replayed
from parity.verify.answer import Answer
from parity.verify.reruns import locator, name_the_layer, repeat, run_again, unproven
from parity.verify.runner import Recorded
from parity.verify.taped import Taped

_SAME_RANKS = "replay needs two runs that train on the same ranks"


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
        mode = modes.replayed(plan, rules.tolerance, neutralises=rules.replay.replay)
        outcome = compare(first.trace, replayed.trace, mode, allowances=allowed, by_themselves=plain)
        for remark in replayed.remarks:
            outcome.note(remark)
        self._look_closer(outcome, replayed, config)
        self._locate(outcome, replayed, config)
        return self.answer(outcome)

    def _look_closer(self, outcome: Outcome, replayed: Recorded, config: RecordConfig) -> None:
        """Where only numbers differ, replay once more: from the same state, a script must repeat itself."""
        findings = outcome.findings
        seen = next((each for each in findings if each.distance is not None and each.cause != "evaluation"), None)
        if seen is None or outcome.verdict != "diverged" or replayed.side is None:
            return
        if not (seen.after_training or seen.cause == "saved-weights"):  # Those show only after their update's step.
            config = replace(config, max_steps=seen.update, layers_at=seen.update)
        again = run_again(self.runner, outcome, f"{replayed.name}-again", replayed, config, " on the tape again")
        second = repeat(self.runner, replayed, again, seen, numbers_only=True)
        if second.unsteady:
            noise = unproven(seen, "same-state", Who(replayed.side.label))
            noise = noise.but(subject=seen.shown_subject, rows=seen.shown_rows, alternatives=seen.alternatives)
            outcome.doubt(text(noise), instead=[noise if each is seen else each for each in findings])
        elif not second.moot and seen.cause in ("forward", "gradient") and seen.update == 1:
            name_the_layer(outcome, seen.cause, self.first.trace, again.trace)

    def _locate(self, outcome: Outcome, replayed: Recorded, config: RecordConfig) -> None:
        """The first run need not be seeded, so it follows its own tape for this."""
        runner, first = self.runner, self.first
        with locator(outcome.findings if outcome.verdict == "diverged" else [], runner.out) as where:
            if not (where.findings and first.side and replayed.side):
                return
            itself = ReplayPlanner(swaps=True)
            compare(first.trace, first.trace, watchers=[itself])
            steps = min(self.steps, where.last_update)
            traces = []
            for side, (run, own) in enumerate(
                ((first, self.playback(f"{replayed.name}-first", self._side, itself.plan)), (replayed, config))
            ):
                name = f"{replayed.name}-operations-{side + 1}"
                own = replace(own, max_steps=steps, operations=where.config(side))
                traces.append(run_again(runner, outcome, name, run, own, " for its operations").trace)
            if not compare(first.trace, traces[0], modes.plain(limit=steps)).findings:
                where.read(outcome)
