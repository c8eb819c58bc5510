"""Diagnosis of a replayed run. It is put back on the other's state after each stage, so every cause shows by itself."""

from collections.abc import Callable, Sequence
from typing import Any

from parity.compare import forward, gradients, start, step
from parity.compare.alignment import Alignment
from parity.compare.data import data
from parity.compare.diagnosis import INPUTS, Diagnosis, first_finding, micro_batches
from parity.compare.evaluation import evaluation
from parity.compare.fixes import fix
from parity.compare.metrics import metrics
from parity.compare.micro import Micro
from parity.compare.numbers import LAST_BITS
from parity.compare.pair import Pair, Shared
from parity.compare.result import Finding
from parity.trace.format import Record

_FORWARD_CAUSES = {"data-content", "train-mode", "precision", "rng", "forward"}


def _unlike_start(pair: Pair) -> Finding | None:
    if not (unlike := pair.b.update.get("unlike")):
        return None
    name = pair.b.name(unlike[0][0])
    evidence = (
        f"{len(unlike)} of {len(pair.b.tensors)} tensors start from more than just another draw: "
        f"another initialiser, another constant, or weights that were not loaded. The first is {name}."
    )
    rows = [[pair.b.name(number), mine, theirs] for number, mine, theirs in unlike[:3]]
    return Finding(
        "initial-weights", evidence, "use the same initialiser, or load the same weights.", subject=name, values=rows
    )


def _noticed(batches: list[Record], key: str) -> Any:
    return next((batch["detail"][key] for batch in batches if key in batch["detail"]), None)


def _prepared_otherwise(micro: Micro) -> Finding | None:
    if not (row := _noticed(micro.b.get("batches", []), "prepared")):
        return None
    evidence = f"From the same examples, {micro.pair.b.label} makes another batch: the {row[0]} differs."
    return Finding("data-content", evidence, fix("data-content"), subject=row[0].removeprefix("field "), values=[row])


def _raw_gradients(pair: Pair) -> Finding | None:
    raw = [side.update["micro"][-1].get("raw") if side.update["micro"] else None for side in pair.sides]
    found = pair.differing(raw[0], raw[1], one_sided=True) if raw[0] and raw[1] else []
    return gradients.gradient_finding(found, pair) if found else None


def _clipping(pair: Pair) -> Finding | None:
    stages = [side.update["gradients"] for side in pair.sides]
    restored = pair.b.update["micro"] and pair.b.update["micro"][-1].get("raw_restored")
    differ = restored and any(stage["changed"] for stage in stages) and pair.differing(*stages)
    return gradients.clipping_finding(pair) if differ else None


class ReplayDiagnosis(Diagnosis):
    def __init__(self, shared: Shared, alignment: Alignment) -> None:
        super().__init__(shared)
        self.alignment = alignment
        self.edited = False
        """Whether the runs change their weights differently after the step, where replay cannot put them back."""
        for finding in alignment.findings:
            self.report(finding)

    @property
    def causes(self) -> set[str]:
        return {finding.cause for finding in self.findings}

    def report(self, finding: Finding | None) -> None:
        """Keep each cause once, at its first update."""
        if finding is None:
            return
        finding = self._blame_setup(finding)
        finding.ranks = finding.ranks or list(self.shared.runs[0].ranks)
        if all(known.update > finding.update for known in self.findings if known.cause == finding.cause):
            others = [known for known in self.findings if known.cause != finding.cause]
            self.findings = sorted([*others, finding], key=lambda known: known.update)

    def _unchecked(self, text: str) -> None:
        if text not in self.alignment.unchecked:
            self.alignment.unchecked.append(text)

    def _check(self, checks: Sequence[Callable[[Any], Finding | None]], subjects: dict[int, Any], update: int) -> bool:
        finding = first_finding(checks, subjects, update)
        self.report(finding)
        return finding is not None

    def update(self, pairs: dict[int, Pair], update: int) -> None:
        self._check([_unlike_start, start.initial_weights], pairs, update)
        self.edited |= any(pair.a.update.get("edited") != pair.b.update.get("edited") for pair in pairs.values())
        frozen = self._check([start.trainable], pairs, update)
        windows_differ = any(gradients.window(pair) for pair in pairs.values())
        # Epochs of other lengths shift windows and per-epoch schedules, which is a consequence and not a cause.
        in_step = update < self.alignment.in_step_until or "data-order" not in self.causes
        if in_step or update == 1:
            self._check([gradients.window], pairs, update)
        upstream = self._check([gradients.zeroing], pairs, update) if self._gradients_differ(pairs) else False
        for micros in micro_batches(pairs):
            upstream |= self._micro_batch(micros, update, windows_differ)
        if upstream or windows_differ:
            self._unchecked("the backward pass, at updates where an earlier stage differs")
        elif not frozen and "gradient-sync" not in self.causes:
            self._check([self._gradient_check(pairs)], pairs, update)
        if not frozen:
            self._check([_clipping], pairs, update)
        rates = first_finding([step.learning_rate], pairs, update)
        if in_step or update == 1:
            self.report(rates)
        self._check([step.optimizer_settings], pairs, update)
        if not rates and not frozen:
            self._check([step.weights], pairs, update)
        if not self.causes & (_FORWARD_CAUSES | {"accumulation"}):
            self._check([step.buffers], pairs, update)

    def _gradients_differ(self, pairs: dict[int, Pair]) -> bool:
        return any(_raw_gradients(pair) for pair in pairs.values())

    def _gradient_check(self, pairs: dict[int, Pair]) -> Callable[[Pair], Finding | None]:
        """Gradients are judged as backward left them, unless the ranks average them only afterwards."""
        taped = all(script["raw_gradients"] for script in self.alignment.scripts.values())
        digests = {(pair.b.update["micro"] or [{}])[-1].get("raw", {}).get("digest") for pair in pairs.values()}
        return _raw_gradients if taped and len(digests) == 1 else gradients.gradients

    def _obstacle(self, reason: str) -> None:
        self.alignment.obstacle = self.alignment.obstacle or reason

    def _note_substitution(self, micro: Micro, update: int) -> None:
        """What the recorder met when it swapped this micro-batch in."""
        batches = micro.b.get("batches", [])
        if reason := _noticed(batches, "unmatched"):
            self._obstacle(f"the batches cannot be matched: {reason}")
        if _noticed(batches, "augmented"):
            self.alignment.neutralise("augmentation", update, "another draw of a random augmentation")
            self._unchecked("small differences in the random augmentation, which is compared only statistically")
        if _noticed(batches, "replayed") == "copied":
            self._unchecked("how examples are prepared, beyond whole epochs: the data set cannot be asked by index")
        if _noticed(batches, "off_tape"):
            self._obstacle("the tape filled up inside an update: raise --replay-size")
        if not (micro.a.get("batches") and batches) and (found := data(micro)) and found.cause == "data-order":
            side = micro.pair.sides[not batches]
            self._obstacle(
                f"the batches cannot be matched: they differ at update {update}, and {side.label} takes its own "
                "from no DataLoader, which is where replay swaps them"
            )

    def _micro_batch(self, micros: dict[int, Micro], update: int, windows_differ: bool) -> bool:
        """Returns whether anything differs, which leaves the gradients unfit to compare."""
        for micro in micros.values():
            self._note_substitution(micro, update)
        if not self.alignment.by_content:
            self._check([_prepared_otherwise], micros, update)
        # Modes and precision are independent of each other; an output that differs is explained by either.
        explained = [self._check([check], micros, update) for check in INPUTS if check is not forward.rng]
        differs = any(explained) or self._check([forward.rng, forward.forward], micros, update)
        restored = all(micro.b.get("outputs_restored") for micro in micros.values())
        if any(explained):
            self._unchecked("the model's own code, at updates where its inputs, modes or precision differ")
        if windows_differ:
            return True
        if not differs or (restored and "precision" not in self.causes):
            for micro in micros.values():
                micro.outputs = "same" if differs else micro.outputs
            return self._check([forward.loss], micros, update) or differs
        return True

    def after_update(self, update: int) -> None:
        if self.alignment.in_step_until != float("inf") and self.causes & {"data-order", "accumulation"}:
            self._unchecked("evaluation and the run's length, since the epochs have other lengths")
            return
        ranks = self.shared.runs[1].ranks
        batches = [batch for rank in ranks.values() for batch in rank.evaluation.get("detail", {}).get("batches", [])]
        same_examples = any(update in script.get("same_examples", ()) for script in self.alignment.scripts.values())
        if (row := _noticed(batches, "prepared")) and not same_examples and "data-content" not in self.causes:
            evidence = f"The runs evaluate other examples, or prepare them differently: the {row[0]} differs."
            self.report(Finding("evaluation", evidence, fix("evaluation"), update, values=[row]))
        if (finding := evaluation(self.shared)) is None:
            return
        finding.update = update
        if finding.subject == "batches" and (finding.distance or 0) < LAST_BITS:
            self._unchecked("the last bits of the evaluation's outputs, since the runs batch it differently")
        elif finding.subject in (None, "mode") or not (self.causes & _FORWARD_CAUSES or self.edited):
            self.report(finding)

    def lengths_differ(self, update: int, rank: int) -> None:
        if self.alignment.in_step_until == float("inf") or not self.causes & {"data-order", "accumulation"}:
            super().lengths_differ(update, rank)

    def end(self, pairs: dict[int, Pair], update: int) -> None:
        if not self.findings:
            self._check([step.final_weights], pairs, update)
            self.report(metrics(self.shared))
