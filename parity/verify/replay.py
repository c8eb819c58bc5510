"""Replay: tape the first run, watch the second on its own, then run the second again on the first one's state."""

from dataclasses import replace

from parity.compare.alignment import Alignment
from parity.compare.comparison import Comparison
from parity.compare.depth import EveryCause
from parity.compare.engine import compare
from parity.compare.evidence import Who
from parity.compare.layers import first_layer
from parity.compare.noise import noise_under_replay
from parity.compare.operations import update_in_question
from parity.compare.pairing.ranks import RankWithRank
from parity.compare.replay.aligner import Aligner
from parity.compare.replay.allowing import count_luck
from parity.record.config import RecordConfig
from parity.report.result import About, Replayed
from parity.verify.answer import Answer
from parity.verify.locating import locator
from parity.verify.runner import Recorded
from parity.verify.taped import Taped


class Replay(Taped):
    def against(self, name: str, alone: Recorded) -> Answer:
        answer = self._against(name, alone, Aligner())
        alignment = answer.comparison.context.alignment
        if alignment and alignment.wants_swapping:  # The random state alone did not bring the same batches.
            return self._against(f"{name}-swapped", alone, Aligner(swaps=True))
        return answer

    def _against(self, name: str, alone: Recorded, aligner: Aligner) -> Answer:
        runner, first, side = self.runner, self.first, alone.side
        assert side is not None
        allowed = runner.rules.replay.allowances
        plain = compare(first.trace, alone.trace, runner.rules.tolerance, watchers=[aligner], allowances=allowed)
        other_ranks = first.trace.ranks.keys() != alone.trace.ranks.keys() or any(
            found.evidence.cause == "topology" for found in plain.findings
        )
        if plain.problems or not all(run.updates for run in plain.context.runs) or other_ranks:
            unchecked = "everything after this, since replay needs two runs that train on the same ranks"
            if plain.passed:  # Only by what was allowed.
                plain.doubts.append(f"Nothing was checked: {unchecked.partition(', since ')[2]}.")
            return Answer(plain, About(Replayed([], [unchecked])))
        alignment = aligner.alignment
        if alignment.obstacle:
            return self._finish(plain, alignment, replayed=False)
        config = self.playback(name, alignment)
        purpose = f" on {plain.context.sides[0]}'s weights, batches and random state"
        replayed = runner.record(name, side, config, purpose=purpose)
        comparison = compare(
            first.trace,
            replayed.trace,
            runner.rules.tolerance,
            RankWithRank(alignment),
            EveryCause(),
            allowances=allowed,
        )
        comparison.remarks += replayed.remarks
        comparison.warnings = plain.warnings  # These are about each script as it runs by itself.
        self._look_closer(comparison, replayed, config)
        self._locate(comparison, replayed, config)
        if not runner.rules.replay.replay:
            count_luck(comparison.context, alignment)
        return self._finish(comparison, alignment, replayed=True)

    def _look_closer(self, comparison: Comparison, replayed: Recorded, config: RecordConfig) -> None:
        """Where only numbers differ, replay once more: from the same state, a script must repeat itself."""
        findings = comparison.findings
        found = next((f for f in findings if f.evidence.distance is not None and f.cause != "evaluation"), None)
        if found is None or comparison.verdict != "diverged" or replayed.side is None:
            return
        config = replace(config, max_steps=found.update, layers_at=found.update)
        again = self.runner.record(f"{replayed.name}-again", replayed.side, config, purpose=" on the tape again")
        control = compare(replayed.trace, again.trace, self.runner.rules.tolerance)
        if control.problems or control.context.runs[1].updates < found.update:
            return
        if any(each.evidence.distance is not None for each in control.findings):
            unsteady = findings[findings.index(found)] = noise_under_replay(found, Who(replayed.side.label))
            comparison.doubts.append(unsteady.text())
        elif found.cause in ("forward", "gradient") and found.update == 1:
            found.layer = first_layer(found, self.first.trace, again.trace)

    def _locate(self, comparison: Comparison, replayed: Recorded, config: RecordConfig) -> None:
        """The first run need not be seeded, so it follows its own tape for this."""
        runner, first = self.runner, self.first
        with locator(comparison.findings if comparison.verdict == "diverged" else [], runner.out) as where:
            if not (where.findings and first.side and replayed.side) or first.strays:
                return
            itself = Aligner(swaps=True)
            compare(first.trace, first.trace, watchers=[itself])
            steps = min(self.steps, max(map(update_in_question, where.findings)))
            sides = (first.side, self.playback(f"{replayed.name}-first", itself.alignment)), (replayed.side, config)
            a, b = (
                runner.record(
                    f"{replayed.name}-operations-{n + 1}",
                    side,
                    replace(own, max_steps=steps, operations=where.config(n)),
                    purpose=" for its operations",
                )
                for n, (side, own) in enumerate(sides)
            )
            if not compare(first.trace, a.trace, pairing=RankWithRank(limit=steps)).findings:
                where.read(compare(a.trace, b.trace))

    def _finish(self, comparison: Comparison, alignment: Alignment, replayed: bool) -> Answer:
        if alignment.obstacle:
            comparison.doubts = [f"Replay is not possible: {alignment.obstacle}."]
            comparison.context.alignment = alignment
            comparison.context.findings, comparison.furthest = alignment.findings[:1], []
        return self.answer(comparison, alignment, replayed)
