"""What reruns add to a finding: whether a side repeats itself, and the layer and the operation that differ."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from parity.compare import modes
from parity.compare.causes import CAUSES
from parity.compare.comparators import Comparator
from parity.compare.engine import compare
from parity.compare.evidence import Evidence, Who, found
from parity.compare.explainers.graphs import first_unsteady
from parity.compare.explainers.layers import first_layer, first_other_call
from parity.compare.explainers.operations import can_be_located, locate, update_in_question
from parity.compare.outcome import Note, Outcome
from parity.console import plural, some
from parity.record.config import OperationsConfig, RecordConfig
from parity.trace.operations import Noted
from parity.trace.reader import Trace
from parity.verify.noise import SAME_SIDE, Control, as_far_as_it_matters, controls_of, over_the_noise, stands_out
from parity.verify.runner import Recorded, Runner
from parity.verify.trials import steadied, with_the_other_setting

_OF_AN_OPERATOR = ("forward", "loss", "gradient", "clipping", "evaluation")


@dataclass(frozen=True)
class Repeat:
    """A side's second start, held against its first."""

    again: Recorded
    moot: str | None
    """Why it shows neither that the script repeats itself nor that it does not."""
    unsteady: Evidence | None
    """Where it first differs."""
    differs_later: bool = False


def _moot(control: Outcome, cause: str, update: int) -> str | None:
    again = control.runs[1]
    if leftovers := again.trace.manifest.leftovers:
        return f"it read {some(leftovers)}, which its first run had written"
    if failure := again.trace.manifest.failure:
        return f"it {failure}"
    if again.updates < update or not control.complete:
        return f"it made {plural(again.updates, 'update')}, and did not get there"
    if cause != "initial-weights" and any(each.cause == "initial-weights" for each in control.findings):
        return "it began from other weights than its first run"
    return None


def _precedes(seen: Evidence, other: Evidence) -> bool:
    """Noise in backward cannot have reached the same update's forward pass."""
    return seen.cause in ("forward", "loss") and other.cause in ("gradient", "clipping", "optimizer")


def repeat(
    runner: Runner,
    first: Recorded,
    again: Recorded,
    seen: Evidence,
    after: int = 0,
    numbers_only: bool = False,
    mode: modes.Mode | None = None,
) -> Repeat:
    """The one check that a run repeats itself, as far as a finding. Its traces leave out `after` updates."""
    control = compare(first.trace, again.trace, mode or modes.plain(runner.rules.tolerance), SAME_SIDE)
    differences = [each for each in control.findings if each.cause != "run-length"]
    early = (each for each in differences if each.update + after + _precedes(seen, each) <= seen.update)
    unsteady = next((each for each in early if each.distance is not None or not numbers_only), None)
    moot = _moot(control, seen.cause, seen.update - after)
    return Repeat(
        again, moot, unsteady.but(update=unsteady.update + after) if unsteady and not moot else None, bool(differences)
    )


def is_noise(unsteady: Evidence) -> bool:
    """Whether a side differs from itself only in the size of numbers, and not for want of a seed."""
    return unsteady.distance is not None and not CAUSES[unsteady.cause].seed_dependent


def unsteady_operator(
    runner: Runner, first: Recorded, config: RecordConfig, unsteady: Evidence, after: int = 0
) -> Evidence | None:
    """From two short starts that note every operator's inputs and results."""
    assert first.side
    if not is_noise(unsteady) or unsteady.format_1 or unsteady.cause not in _OF_AN_OPERATOR:
        return None
    update, noted = max(1, update_in_question(unsteady) - after), []
    steps = config.max_steps if config.inference else min(update, config.max_steps or update)
    updates = sorted({1, update})  # This time it may come sooner.
    with TemporaryDirectory(prefix=".operations-", dir=runner.out.absolute()) as scratch:
        for folder in (Path(scratch, "0"), Path(scratch, "1")):
            folder.mkdir()
            asked, name = OperationsConfig(str(folder), updates, nodes=True), f"{first.name}-noise-{runner.runs}"
            own = replace(config, max_steps=steps, finish=False, layers_at=None, operations=asked)
            runner.rerun(name, first.side, own, " again, to find the operator that does not repeat")
            each_update = (Noted(folder, unsteady.rank, number) for number in updates)
            noted.append(
                [graph for each in each_update for kind in ("backward", "evaluation") for graph in each.graphs(kind)]
            )
    side = Who(first.trace.manifest.label)
    return next(filter(None, (first_unsteady(a, b, side) for a, b in zip(*noted, strict=False))), None)


def unproven(first: Evidence, pattern: str, side: Who) -> Evidence:
    """The finding that a script does not repeat itself, in the place of `first`."""
    place = {"update": first.update, "rank": first.rank, "ranks": first.ranks, "sides": first.sides}
    seen = found("nondeterminism", pattern, first=first, side=side, distance=first.distance, where=first.where)
    return seen.but(format_1=first.format_1, **place)


def describe_noise(outcome: Outcome, runner: Runner, first: Recorded, unsteady: Evidence, after: int = 0) -> Evidence:
    """That a side does not repeat itself, with the operator and its line, and what would steady it."""
    side = Who(first.trace.manifest.label, unsteady.sides[0].framework)
    rows = [[f"{name} ({side}, twice)", *values] for name, *values in unsteady.shown_rows]
    noise = unproven(unsteady, "twice", side).but(subject=unsteady.cause, rows=rows)
    with outcome.explaining():
        noise = noise.explained(unsteady_operator(runner, first, runner.config, unsteady, after))
        own = unsteady.but(update=unsteady.update - after)
        updates = None if own.after_training or not own.update else update_in_question(own)
        noise = noise.explained(steadied(runner, first, own, updates))
    return noise


def tell_noise(
    outcome: Outcome, runner: Runner, first: Recorded, unsteady: Evidence, after: int = 0, reason: str | None = None
) -> None:
    """In the place of whatever was found."""
    noise = describe_noise(outcome, runner, first, unsteady, after)
    reason = reason or f"{noise.side} does not repeat itself, so a difference from the other run proves nothing."
    outcome.doubt(reason, instead=[noise])


def look_over_the_noise(
    outcome: Outcome, runner: Runner, a: Recorded, b: Recorded, noisy: Recorded, limit: int | None
) -> Outcome:
    """Two plain runs again, with each stage allowed the noise of whichever sides can be started."""

    def judge(comparator: Comparator, updates: int | None) -> Outcome:
        return compare(a.trace, b.trace, modes.plain(comparator, updates), allowances=outcome.allowances)

    def to_its_end(first: Recorded) -> Recorded:
        facts = first.trace.manifest
        if not (first.side and (facts.status == "halted" or facts.max_steps != runner.config.max_steps)):
            return first
        return run_again(runner, outcome, f"{first.name}-whole", first, runner.config, " again, to its end")

    # The noisy side gets the further starts: a single repeat lies close to its first run in one case of ten.
    order = 1 if noisy is a else -1
    if not as_far_as_it_matters(judge, limit)[1]:  # A side may have been ended as soon as the noise showed.
        a, b = to_its_end(a), to_its_end(b)
    sides = [controls_of(runner, first) for first in (a, b)[::order] if first.side]
    controls: list[Control] = [*(each[0] for each in sides), *sides[0][1:]]
    return over_the_noise(judge, controls, as_far_as_it_matters(judge, limit)[0])[0]


def run_again(
    runner: Runner, outcome: Outcome, name: str, first: Recorded, config: RecordConfig, purpose: str
) -> Recorded:
    assert first.side
    again = runner.rerun(name, first.side, config, purpose)
    for remark in again.remarks:
        outcome.note(remark)
    return again


def name_the_layer(outcome: Outcome, cause: str, a: Trace, b: Trace) -> None:
    outcome.explain(cause, lambda seen: seen.explained(first_layer(seen, a, b)))


class Locator:
    """Asks reruns for the single operations of the updates in question."""

    def __init__(self, findings: list[Evidence], folder: Path, after: int) -> None:
        self.findings, self._folder, self._after = list(filter(can_be_located, findings)), folder, after

    @property
    def last_update(self) -> int:
        return max(map(update_in_question, self.findings))

    def config(self, side: int) -> OperationsConfig | None:
        """For a rerun of the first side or the second."""
        if not self.findings:
            return None
        (folder := self._folder / str(side)).mkdir(exist_ok=True)
        return OperationsConfig(str(folder), [update_in_question(each) - side * self._after for each in self.findings])

    def _locate(self, exact: bool, seen: Evidence) -> Evidence | None:
        place = seen.rank, update_in_question(seen)
        return locate(seen, Noted(self._folder / "0", *place), Noted(self._folder / "1", *place, self._after), exact)

    def read(self, outcome: Outcome, exact: bool = True) -> None:
        for seen in self.findings:
            outcome.explain(seen.cause, partial(self._locate, exact))


@contextmanager
def locator(findings: list[Evidence], out: Path, after: int = 0) -> Iterator[Locator]:
    """The second side resumes the first `after` an update, if that is given."""
    with TemporaryDirectory(prefix=".operations-", dir=out.absolute()) as folder:
        yield Locator(findings, Path(folder), after)


@dataclass
class _FollowUp:
    """Of the first difference between two plain runs."""

    outcome: Outcome
    runner: Runner
    where: Locator

    def __post_init__(self) -> None:
        self.seen = self.outcome.findings[0]
        self.unsteady: tuple[Recorded, Evidence] | None = None
        """The side that does not repeat itself, and where it first differs."""
        self.differs_later = False

    def _again(self, first: Recorded, layers_at: int | None, operations: OperationsConfig | None = None) -> Recorded:
        runner, seen, limit = self.runner, self.seen, self.runner.rules.max_steps
        steps = seen.update + (seen.cause in ("evaluation", "weight-average", "saved-weights"))
        until = min(steps, limit or steps) if seen.update and not seen.after_training else limit
        finish = runner.rules.starts.finish and until == limit
        config = replace(runner.config, max_steps=until, finish=finish, layers_at=layers_at, operations=operations)
        name, purpose = f"{first.name}-again-{runner.runs}", f", up to update {seen.update}" if seen.update else ""
        return run_again(runner, self.outcome, name, first, config, f" again{purpose}")

    def _repeats(self, side: int, first: Recorded, layers_at: int | None) -> Trace | None:
        """The trace of its second start, if that is the same."""
        assert first.side
        outcome, label = self.outcome, first.side.label
        if self.runner.rules.starts.no_reruns:
            outcome.note(f"{label} was not run again, to see whether it repeats itself: --no-reruns was given.")
            return None
        second = repeat(self.runner, first, self._again(first, layers_at, self.where.config(side)), self.seen)
        if self.where.findings and (second.moot or second.unsteady):  # Watching each operation turns fast paths off.
            self.where.findings = []
            second = repeat(self.runner, first, self._again(first, layers_at), self.seen)
        if second.moot:
            outcome.note(f"A rerun of {label} cannot show whether it repeats itself: {second.moot}.")
        elif second.unsteady:
            self.unsteady = first, second.unsteady
        self.differs_later |= second.differs_later
        return None if second.moot or second.unsteady else second.again.trace

    def tell_noise_apart(self, firsts: dict[int, Recorded]) -> None:
        outcome, seen, (a, b) = self.outcome, self.seen, (run.trace for run in self.outcome.runs)
        layers_at = None
        if seen.cause in ("forward", "gradient") and len(firsts) == 2:
            layers_at = seen.update or first_other_call(a, b)
        if layers_at == 1:  # A first start describes the layers of its first update.
            name_the_layer(outcome, seen.cause, a, b)
        reruns: list[Trace] = []
        for side, first in firsts.items():
            if not (again := self._repeats(side, first, layers_at)):
                return
            reruns.insert(0, again)
        if layers_at:
            name_the_layer(outcome, seen.cause, *reruns)
        repeats = found("reruns", "repeat", count=len(reruns), differs_later=self.differs_later)
        outcome.explain(seen.cause, lambda known: known.explained(repeats))
        self.where.read(outcome)

    def only_locate(self, a: Recorded, b: Recorded) -> None:
        """The scripts need not repeat themselves for this, as long as the same finding shows."""
        rules, seen = self.runner.rules, self.seen
        if not self.where.findings or rules.starts.no_reruns:
            return
        x, y = (self._again(first, 1, self.where.config(side)).trace for side, first in enumerate((a, b)))
        again = compare(x, y, modes.plain(rules.tolerance), allowances=self.outcome.allowances)
        if any(
            (each.cause, each.pattern, each.update) == (seen.cause, seen.pattern, seen.update)
            for each in again.findings
        ):
            self.where.read(self.outcome)


def follow_up(
    outcome: Outcome, a: Recorded, b: Recorded, runner: Runner, same_script: bool, limit: int | None = None
) -> Outcome:
    """Another outcome only if a side does not repeat itself, and the runs differ by much more than that."""
    if outcome.verdict != "diverged" or runner.peers.count > 1:
        return outcome
    seen = outcome.findings[0]
    by_seed = same_script and (CAUSES[seen.cause].seed_dependent or seen.cause == "data-content")
    firsts = {side: first for side, first in ((1, b), (0, a)) if first.side and (side or not by_seed)}
    with locator([seen] if len(firsts) == 2 else [], runner.out) as where:
        reruns = _FollowUp(outcome, runner, where)
        if by_seed or seen.distance is not None:
            reruns.tell_noise_apart(firsts)
        else:
            reruns.only_locate(a, b)
    if not reruns.unsteady:
        if not runner.rules.starts.no_reruns:
            made = outcome.runs[0].updates
            made = min(made, a.trace.manifest.max_steps or made)  # If `a` is a rerun.
            outcome.explain(seen.cause, partial(with_the_other_setting, runner, a, b, made))
        return outcome
    first, unsteady = reruns.unsteady
    over = look_over_the_noise(outcome, runner, a, b, first, limit) if is_noise(unsteady) else None
    if over and over.verdict == "diverged":
        for note in outcome.events(Note):
            over.add(note, note.text)
        stands_out(over, unsteady, Who(first.trace.manifest.label))
        return over
    tell_noise(outcome, runner, first, unsteady)
    return outcome
