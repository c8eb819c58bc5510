"""From two runs that were each left to themselves, works out what the second must be given to follow the first."""

from parity.compare.alignment import Alignment
from parity.compare.context import Context
from parity.compare.evidence import Evidence, Found, Who
from parity.compare.pairing.micro import agree
from parity.compare.pairing.pair import Pair
from parity.compare.pairing.ranks import Pairs
from parity.compare.replay import epochs, sampling
from parity.compare.replay.allowing import allowed_settings
from parity.compare.runs import Rank, Run
from parity.compare.stages.evaluation import listed_batches
from parity.compare.stages.gradients import averaging
from parity.compare.stages.initial import unpaired
from parity.compare.stages.randomness import WorkersRepeat, noise_of
from parity.console import some
from parity.trace.plan import RankPlan
from parity.trace.schema import Batch, Tensor


class LoadsAlone(Evidence):
    cause = "initial-weights"
    loads: Who

    def sentence(self, a: Who, b: Who) -> str:
        return f"{self.loads} loads {self.subject} from a state dict, and {self.side} leaves it as it was built."


class LoadsOthers(Evidence):
    cause = "initial-weights"

    def sentence(self, a: Who, b: Who) -> str:
        return f"Both runs load {self.subject} from a state dict, and get other values."


class FrozenAndNotDrawn(Evidence):
    cause = "initial-weights"

    def sentence(self, a: Who, b: Who) -> str:
        return f"{self.subject} has other values. It is frozen, and no random initialiser was seen to fill it."


class OtherEvaluationSet(Evidence):
    cause = "evaluation"

    def sentence(self, a: Who, b: Who) -> str:
        return "After this update the runs evaluate other examples."


class RepeatsItsState(Evidence):
    cause = "rng"

    def sentence(self, a: Who, b: Who) -> str:
        return f"{self.side} returns to a random state that it has used before, so it repeats its dropout masks."


class _Habits:
    """What one run does over many updates, kept as digests."""

    def __init__(self) -> None:
        self.epochs = epochs.Epochs()
        self.states: set[str] = set()
        self.repeats_at: int | None = None
        """The first update that starts from a random state that an earlier one used."""

    def watch(self, run: Run) -> None:
        self.epochs.watch(run)
        for rank in run.active[:1]:
            for state in (str(micro.rng) for micro in rank.update.micro if micro.rng):
                if state in self.states:
                    self.repeats_at = self.repeats_at or rank.updates
                self.states.add(state)


def _keys(mine: list[Batch], theirs: list[Batch]) -> dict[str, str]:
    return {y.key: x.key for x, y in zip(mine, theirs, strict=True)}


def _evaluated(batches: list[Batch]) -> tuple[set[tuple[int | None, int]], set[int]]:
    indices = {(batch.of, index) for batch in batches for index in batch.sampled()}
    return indices, {digest for batch in batches for digest in batch.example_digests()}


def _is_a_copy(tensor: Tensor, side: Rank) -> bool:
    """As a target network's weights are of the model's own."""
    return any(other.digest == tensor.digest and not other.loaded for other in side.tensors)


def _was_drawn(run: Run, number: int) -> bool:
    """Of a sharded tensor, only the rank with the last row can tell."""
    return any(tensor.drawn for rank in run.ranks.values() for tensor in rank.tensors[number : number + 1])


def _steps_on_copies(side: Rank) -> bool:
    """Whether its optimizer has none of a model's tensors, but master weights of their shapes."""
    trained = [side.tensors[number] for number in side.trained]
    shapes = {tensor.layout.partition("[")[2] for tensor in side.tensors if tensor.model}
    return bool(trained) and all(not each.model and each.layout.partition("[")[2] in shapes for each in trained)


class Aligner:
    """A watcher of the engine's reading."""

    def __init__(self, swaps: bool = False) -> None:
        """With `swaps`, a batch that comes from no DataLoader is swapped where it enters the model."""
        self.alignment, self._swaps = Alignment(), swaps
        self._habits = _Habits(), _Habits()

    def _report(self, context: Context, evidence: Evidence) -> None:
        evidence.given = evidence.cause == "initial-weights"
        self.alignment.findings.append(Found(evidence, context.sides, evidence.update or 1))

    def _script(self, pair: Pair) -> RankPlan:
        return self.alignment.scripts.setdefault(pair.b.number, RankPlan(sources=[pair.a.number]))

    def watch(self, context: Context, pairs: Pairs) -> None:
        self._evaluation(context, pairs)
        for habits, run in zip(self._habits, context.runs, strict=True):
            habits.watch(run)
        averaged_late = len({rank.update.gradients.probe for rank in context.runs[0].active}) > 1
        for pair in pairs.values():
            if pair.a.current and pair.b.current:
                self._update(pair, averaged_late)

    def finish(self, context: Context, pairs: Pairs) -> None:
        self._evaluation(context, pairs)
        for pair in pairs.values():
            self._script(pair).tensors = {theirs: mine for mine, theirs in pair.tensors.items()}
            self._tensors(pair)
            if len(copying := [side.who for side in pair.sides if _steps_on_copies(side)]) == 1:
                self.alignment.obstruct(f"only {copying[0]} steps on master weights, and not on its model's own")
                return
        self._epochs(context)
        if len(noisy := [(run, noise) for run in context.runs if (noise := noise_of(run))]) == 1:
            self._report(context, WorkersRepeat(noisy[0][1], side=noisy[0][0].who, subject=noisy[0][1].first.generator))
        repeating = [(run, h.repeats_at) for run, h in zip(context.runs, self._habits, strict=True) if h.repeats_at]
        if len(repeating) == 1:
            run, update = repeating[0]
            where = run.first.seeded_at() if run.first else []
            self._report(context, RepeatsItsState(side=run.who, update=update, where=where))

    def _follow(self, pair: Pair) -> None:
        (a, b), alignment = pair.sides, self.alignment
        self._script(pair).window_lengths.append(len(b.update.micro))
        if given := allowed_settings(pair):
            self._script(pair).given[b.updates] = given
        if a.update.unusual or b.update.unusual:
            alignment.obstruct("it needs an optimizer's step, outside backward, to put one run back on the other")
        if extra := unpaired(pair):
            side, other, number = extra
            alignment.obstruct(
                f"the parameters cannot be matched: {side.who} trains {side.name(number)} "
                f"({side.tensors[number].layout}), and {other.who} has nothing like it"
            )

    def _update(self, pair: Pair, averaged_late: bool) -> None:
        (a, b), alignment, script = pair.sides, self.alignment, self._script(pair)
        self._follow(pair)
        if averaged_late:  # By hand, after backward, or not at all.
            script.raw_gradients = False
        if not any(found.cause == "gradient-sync" for found in alignment.findings) and (evidence := averaging(pair)):
            evidence.update = a.updates
            self._report(pair.context, evidence)
        for place, (mine, theirs) in enumerate(zip(a.update.micro, b.update.micro, strict=False), 1):
            if not (mine.calls and theirs.calls):
                continue
            if self._swaps and not (mine.batches and theirs.batches):
                script.inline[f"{a.updates}-{place}"] = [(a.number, f"{a.updates}-{place}", 0, 1, 1)]
            if bool(mine.modes.eval) != bool(theirs.modes.eval):
                script.other_mode.append(a.updates)
            if mine.rng and theirs.rng and mine.rng != theirs.rng:
                alignment.neutralise("rng", a.updates, "another random state, and so other dropout masks")
            if len(mine.batches) == len(theirs.batches):
                script.batches.update(_keys(mine.batches, theirs.batches))
                if agree(mine.batch_fields(), theirs.batch_fields()):
                    continue
                indices = [[batch.indices for batch in each.batches] for each in (mine, theirs)]
                if pair.context.allowances and all(indices[0]) and indices[0] == indices[1]:
                    alignment.neutralise("data-content", a.updates, "other values in the same examples")
                else:
                    alignment.neutralise("data-order", a.updates, "another order of examples, or another deal to ranks")

    def _evaluation(self, context: Context, pairs: Pairs) -> None:
        mine, theirs = (listed_batches(run.evaluations) for run in context.runs)
        update = max((record.update for run in context.runs for record in run.evaluations), default=0)
        if not (mine and theirs and update):
            return
        (indices_a, examples_a), (indices_b, examples_b) = _evaluated(mine), _evaluated(theirs)
        if examples_a != examples_b and (not indices_a or indices_a != indices_b):
            row = ["distinct examples", len(indices_a or examples_a), len(indices_b or examples_b)]
            self._report(context, OtherEvaluationSet(update=update, rows=[row]))
            return
        listed = {pair: [listed_batches([side.evaluation]) for side in pair.sides] for pair in pairs.values()}
        if all(len(x) == len(y) for x, y in listed.values()):
            for pair, (x, y) in listed.items():
                self._script(pair).batches.update(_keys(x, y))
            if examples_a == examples_b:
                self.alignment.same_examples.add(update)

    def _same_start(self, pair: Pair, number: int) -> bool:
        return pair.a.tensors[number].digest == pair.b.tensors[pair.tensors[number]].digest

    def _tensors(self, pair: Pair) -> None:
        (a, b), alignment = pair.sides, self.alignment
        unproven = []
        for number, other in pair.tensors.items():
            mine, theirs = a.tensors[number], b.tensors[other]
            late = bool(mine.seen or theirs.seen) and number not in a.trained
            if late:
                self._script(pair).keeps.append(other)
            if late and mine.digest != theirs.digest and mine.kind == "parameter" and not pair.context.both_current:
                alignment.leave(
                    f"how {mine.model} got its weights, since it first shows itself after training has begun"
                )
            if self._same_start(pair, number) or mine.kind == "cache" or late:
                continue
            drawn = all(map(_was_drawn, pair.context.runs, (number, other))) or not pair.context.both_current
            if mine.layout.partition("[")[2] != theirs.layout.partition("[")[2]:
                alignment.obstruct(
                    f"the parameters cannot be matched: {a.name(number)} is {mine.layout} in {a.who}, "
                    f"and {theirs.layout} in {b.who}"
                )
            elif mine.loaded != theirs.loaded:
                loads, draws = pair.ordered(mine.loaded)
                self._report(pair.context, LoadsAlone(loads.who, side=draws.who, subject=a.name(number)))
            elif mine.loaded and not (_is_a_copy(mine, a) or _is_a_copy(theirs, b)):
                self._report(pair.context, LoadsOthers(subject=a.name(number)))
            elif not drawn and mine.kind == "parameter" and number not in a.trained and other not in b.trained:
                self._report(pair.context, FrozenAndNotDrawn(subject=a.name(number)))
            else:
                alignment.neutralise("initial-weights", 1, "another draw of the starting weights")
                alignment.redrawn.append(a.name(number))
                unproven += [] if drawn else [a.name(number)]
        if unproven:
            alignment.leave(f"whether {some(unproven)} were drawn or loaded: only their distribution was compared")

    def _epochs(self, context: Context) -> None:
        alignment, runs = self.alignment, context.runs
        a, b = (habits.epochs.finish(run.stopped) for habits, run in zip(self._habits, runs, strict=True))
        alignment.by_content = epochs.stored_in_another_order(a, b)
        if evidence := epochs.order_fault(a, b, context.sides) or sampling.other_odds(a, b, alignment):
            self._report(context, evidence)
        starts = [[epoch.update for epoch in side] + [run.updates + 1] for side, run in ((a, runs[0]), (b, runs[1]))]
        parted = [min(x, y) for x, y in zip(*starts, strict=False) if x != y]
        if parted and any(x.batches != y.batches or x.update != y.update for x, y in zip(a, b, strict=False)):
            alignment.in_step_until = parted[0] - 1
        if a and b and not (a[0].whole and b[0].whole):
            alignment.leave("whether the first epoch covers the same examples: replay ended inside it")
        if a and b and min(len(a), len(b)) < 2 and any(run.stopped for run in runs):
            alignment.leave("whether each epoch is shuffled afresh: replay ended before the second")
