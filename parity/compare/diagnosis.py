"""The order of the checks. The earliest stage that differs, over all ranks, is the cause."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from parity.compare import data, forward, gradients, start, step
from parity.compare.evaluation import evaluation
from parity.compare.fixes import fix
from parity.compare.metrics import metrics
from parity.compare.micro import Micro
from parity.compare.numbers import LAST_BITS
from parity.compare.pair import Pair, Shared
from parity.compare.result import Finding
from parity.console import plural
from parity.trace.format import Record

T = TypeVar("T", Pair, Micro)

_START = (start.independent_processes, start.architecture, start.initial_weights, start.trainable)
INPUTS = (
    data.data,
    forward.edited_weights,
    forward.train_mode,
    forward.precision,
    forward.rng,
    data.prepared_in_the_step,
)
_MICRO = (*INPUTS, forward.forward, forward.loss)
_UPDATE = (
    gradients.zeroing_that_matters,
    gradients.gradient_sync,
    gradients.gradients,
    step.learning_rate,
    step.optimizer_settings,
    step.weights,
    step.buffers,
)
_CHAIN = ["weights", "batches", "modes", "random state", "outputs", "losses", "gradients", "learning rates"]
_AGREED = {
    "trainable": 1, "data-order": 1, "data-content": 1, "accumulation": 1, "train-mode": 2, "precision": 2, "rng": 3,
    "forward": 4, "loss": 4, "gradient-sync": 6, "clipping": 6, "gradient": 6, "learning-rate": 7, "optimizer": 7,
}  # fmt: skip


def first_finding(
    checks: Sequence[Callable[[T], Finding | None]], subjects: dict[int, T], update: int
) -> Finding | None:
    """The first check that fails on any rank, with every rank on which it does."""
    for check in checks:
        if found := {rank: finding for rank, subject in subjects.items() if (finding := check(subject))}:
            rank, finding = next(iter(found.items()))
            finding.update, finding.rank = update, rank
            finding.ranks = [other for other in found if found[other].cause == finding.cause]
            return finding
    return None


def micro_batches(pairs: dict[int, Pair]) -> Iterator[dict[int, Micro]]:
    counts = {rank: min(len(side.update["micro"]) for side in pair.sides) for rank, pair in pairs.items()}
    for index in range(max(counts.values(), default=0)):
        yield {rank: Micro(pair, index) for rank, pair in pairs.items() if index < counts[rank]}


def _first_in_update(pairs: dict[int, Pair], update: int) -> Finding | None:
    if finding := first_finding((*_START, gradients.window), pairs, update):
        return finding
    for micros in micro_batches(pairs):
        if finding := first_finding(_MICRO, micros, update):
            return finding
    return first_finding(_UPDATE, pairs, update)


def setup_differences(shared: Shared) -> dict[str, list[object]]:
    setups: list[Record] = [run.first.start.get("setup", {}) if run.first else {} for run in shared.runs]
    return {name: [value, setups[1][name]] for name, value in setups[0].items() if setups[1].get(name, value) != value}


class Diagnosis:
    """Looks for the first cause and then stops, since all that follows is its consequence."""

    def __init__(self, shared: Shared) -> None:
        self.shared = shared
        self.findings: list[Finding] = []
        self._one_evaluated: int | None = None

    def report(self, finding: Finding | None) -> None:
        if finding and not self.findings:
            finding.ranks = finding.ranks or list(self.shared.runs[0].ranks)
            finding.agreed = finding.agreed or _agreed(finding)
            self.findings.append(self._blame_setup(finding))

    def _blame_setup(self, finding: Finding) -> Finding:
        differences = setup_differences(self.shared)
        if finding.distance is None or not differences:
            return finding
        names = " and ".join(differences)
        finding.values = [[name, *values] for name, values in differences.items()] + finding.values
        finding.evidence += f" The runs also differ in {names}, which alone can change last bits."
        if finding.distance < LAST_BITS and not self.shared.tolerance:
            finding.cause, finding.alternatives, finding.fix = "topology", [finding.cause], fix("setup")
        return finding

    def begin(self) -> None:
        self.report(start.topology(*self.shared.runs))

    def after_update(self, update: int) -> None:
        """Check the evaluation that follows `update`."""
        if not self.findings and (finding := evaluation(self.shared)):
            finding.update = update
            self.report(finding)
            if not all(any(rank.evaluation for rank in run.ranks.values()) for run in self.shared.runs):
                self._one_evaluated = update

    def update(self, pairs: dict[int, Pair], update: int) -> None:
        if not self.findings:
            self.report(_first_in_update(pairs, update))
        elif self._one_evaluated == update - 1:
            # If only one side drops an epoch's short last batch, it evaluates early. The batch is the cause.
            finding = _first_in_update(pairs, update)
            if finding and finding.subject == "batch size":
                self.findings.clear()
                self.report(finding)

    def lengths_differ(self, update: int, rank: int) -> None:
        """Report it once the totals are known."""
        counts = [run.ranks[rank].updates if rank in run.ranks else 0 for run in self.shared.runs]
        short, long = self.shared.runs if counts[0] < counts[1] else self.shared.runs[::-1]
        ending = "is ended by --max-steps" if short.stopped else "exits cleanly"
        total = "goes on" if long.halted else f"makes {max(counts)}"
        evidence = f"{short.label} {ending} after {plural(min(counts), 'update')}, and {long.label} {total}."
        if short.first is None:
            evidence += " No backward pass was seen in it: check that it is a Python command, run without -I, -E or -S."
        elif left := short.first.end.get("backward_passes_left"):
            evidence += f" It ran {plural(left, 'backward pass')} with no optimizer step after them."
        advice = fix("run-length", short.first.framework if short.first else "torch")
        self.report(Finding("run-length", evidence, advice, update, rank, values=[["updates", *counts]]))

    def end(self, pairs: dict[int, Pair], update: int) -> None:
        if not self.findings:
            self.report(first_finding([step.final_weights], pairs, update) or metrics(self.shared))


def _agreed(finding: Finding) -> str:
    if finding.cause in ("evaluation", "run-length"):
        done = finding.update - (finding.cause == "run-length")
        return f"Training agrees for {plural(done, 'update')}." if done else ""
    stages = _CHAIN[: _AGREED.get(finding.cause, 0)]
    if not stages:
        return f"Everything agrees for {plural(finding.update - 1, 'update')}." if finding.update > 1 else ""
    listed = f"{', '.join(stages[:-1])} and {stages[-1]}" if len(stages) > 1 else stages[0]
    return f"{listed.capitalize()} agree up to here."
