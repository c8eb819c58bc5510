"""Works out what the second run must be given to follow the first, rank with rank."""

from collections import defaultdict

from parity.compare.context import Context, ReplayPlan
from parity.compare.evidence import Evidence, found
from parity.compare.pairing import Pairs
from parity.compare.pairs import Pair, agree
from parity.compare.planning import epochs
from parity.compare.runs import ParamId, Rank, Run, TensorSpec
from parity.compare.stages.evaluation import listed_batches
from parity.compare.stages.gradients import averaging
from parity.compare.stages.optimizer import algorithm
from parity.compare.stages.randomness import noise_of
from parity.compare.stages.weights import unpaired
from parity.console import some
from parity.trace.format import spans
from parity.trace.plan import RankPlan
from parity.trace.schema import Batch, Spans, Value

UNMATCHED = "the parameters cannot be matched"
"""How an obstacle begins if the models are laid out otherwise."""


class _History:
    """What one run does over many updates, kept as digests."""

    def __init__(self) -> None:
        self.epochs = epochs.Epochs()
        self.states: set[str] = set()
        self.repeats_at: int | None = None
        """The first update that starts from a random state that an earlier one used."""
        self.same_inputs: set[bool] = set()
        self.same_states: set[bool] = set()
        """For each micro-batch on several ranks: whether all have the same inline batch, or random state."""

    def watch(self, run: Run) -> None:
        self.epochs.watch(run)
        for rank in run.active[:1]:
            for state in (str(micro.rng) for micro in rank.update.micro if micro.rng):
                if state in self.states:
                    self.repeats_at = self.repeats_at or rank.updates
                self.states.add(state)
        for micros in zip(*(rank.update.micro for rank in run.active), strict=False) if len(run.active) > 1 else ():
            if micros[0].input_fields() and not micros[0].batches:
                self.same_inputs.add(all(each.input_fields() == micros[0].input_fields() for each in micros))
            if micros[0].rng:
                self.same_states.add(all(each.rng == micros[0].rng for each in micros))


def _keys(mine: list[Batch], theirs: list[Batch]) -> dict[str, str]:
    return {y.key: x.key for x, y in zip(mine, theirs, strict=True)}


def _evaluated(batches: list[Batch]) -> tuple[set[tuple[int | None, int]], set[int]]:
    indices = {(batch.of, index) for batch in batches for index in batch.sampled()}
    return indices, {digest for batch in batches for digest in batch.example_digests()}


def _is_a_copy(tensor: TensorSpec, side: Rank) -> bool:
    """As a target network's weights are of the model's own."""
    return any(other.digest == tensor.digest and not other.loaded for other in side.tensors)


def _was_drawn(run: Run, tensor: TensorSpec) -> bool:
    """Of a sharded tensor, only the rank with the last row can tell."""
    return any(part.drawn for part in run.layout.parts[tensor.id].values())


def _start_apart(run: Run, namesakes: set[ParamId]) -> list[str]:
    """The trained tensors of which several ranks hold the same part, with other starting values."""
    trained = {rank.tensors[number].id for rank in run.ranks.values() for number in rank.trained} - namesakes
    return [
        tensor.name
        for tensor, parts in run.layout.parts.items()
        if tensor in trained
        and len({(part.shard, part.digest) for part in parts.values()}) > len({part.shard for part in parts.values()})
    ]


def _steps_on_copies(side: Rank) -> bool:
    """Whether its optimizer has none of a model's tensors, but master weights of their shapes."""
    trained = [side.tensors[number] for number in side.trained]
    shapes = {tensor.layout.partition("[")[2] for tensor in side.tensors if tensor.model}
    return bool(trained) and all(not each.model and each.layout.partition("[")[2] in shapes for each in trained)


def _allowed_settings(pair: Pair) -> list[tuple[Spans, dict[str, Value]]]:
    """For the second run's step: the first one's value of each rate and setting that is allowed to differ."""
    allowances, a, b = pair.context.outcome.allowances, pair.a.optimizer, pair.b.optimizer
    members: dict[tuple[int, int], list[int]] = defaultdict(list)
    for number, other in pair.tensors.items() if allowances else ():
        if number in a.group_of and other in b.group_of:
            members[a.group_of[number], b.group_of[other]].append(other)
    given = []
    for (x, y), numbers in members.items():
        mine, theirs = ({"lr": each.lr[n], **algorithm(each.kind, each.settings[n])} for each, n in ((a, x), (b, y)))
        values = {
            name: value
            for name, value in mine.items()
            if value != theirs.get(name, None if name == "decoupled_weight_decay" else value)
            and any(each.covers("learning-rate" if name == "lr" else "optimizer", name) for each in allowances)
        }
        if values:
            given.append(([(start, stop) for start, stop in spans(sorted(numbers))], values))
    return given


class ReplayPlanner:
    """A watcher of the engine's reading."""

    def __init__(self, swaps: bool = False) -> None:
        """With `swaps`, a batch that comes from no DataLoader is swapped where it enters the model."""
        self.plan, self._swaps = ReplayPlan(), swaps
        self._histories = _History(), _History()
        self.first_finding: list[Evidence] = []
        """What is still known if the plan has an obstacle."""

    def _report(self, seen: Evidence) -> None:
        self.plan.findings.append(seen.but(given=seen.cause == "initial-weights"))

    def _for_rank(self, pair: Pair) -> RankPlan:
        return self.plan.ranks.setdefault(pair.b.number, RankPlan(sources=[pair.a.number]))

    def watch(self, context: Context, pairs: Pairs) -> None:
        self._evaluation(context, pairs)
        for history, run in zip(self._histories, context.runs, strict=True):
            history.watch(run)
        averaged_late = len({rank.update.gradients.probe for rank in context.runs[0].active}) > 1
        for pair in pairs.values():
            if pair.a.current and pair.b.current:
                self._update(pair, averaged_late)

    def finish(self, context: Context, pairs: Pairs) -> None:
        self._evaluation(context, pairs)
        self._finish(context, pairs)
        self.first_finding = list(map(context.placed, self.plan.findings[:1]))

    def _finish(self, context: Context, pairs: Pairs) -> None:
        for pair in pairs.values():
            self._for_rank(pair).tensors |= {theirs: self._place(pair, mine) for mine, theirs in pair.tensors.items()}
            self._tensors(pair)
            if len(copying := [side.who for side in pair.sides if _steps_on_copies(side)]) == 1:
                self.plan.obstruct(f"only {copying[0]} steps on master weights, and not on its model's own")
                return
        self._ranks(context)
        self._epochs(context)
        if len(noisy := [(run, noise) for run in context.runs if (noise := noise_of(run))]) == 1:
            run, noise = noisy[0]
            self._report(found("rng", "repeated-noise", noise=noise, side=run.who, subject=noise.first.generator))
        repeating = [(run, h.repeats_at) for run, h in zip(context.runs, self._histories, strict=True) if h.repeats_at]
        if len(repeating) == 1:
            run, update = repeating[0]
            where = run.first.seeded_at() if run.first else []
            self._report(found("rng", "repeated-state", side=run.who, update=update, where=where))

    def _place(self, pair: Pair, number: int) -> int:
        """What the tape calls that tensor of the first run."""
        return number

    def _namesakes(self, side: int) -> set[ParamId]:
        """The names that stand for another tensor on each rank."""
        return set()

    def _ranks(self, context: Context) -> None:
        """Each rank is about to be given the first run's values, which would hide how they stand to one another."""
        apart = [_start_apart(run, self._namesakes(side)) for side, run in enumerate(context.runs)]
        if bool(apart[0]) != bool(apart[1]) and not self.plan.obstacle:
            names, row = apart[0] or apart[1], ["tensors whose start differs between ranks", *map(len, apart)]
            side = context.sides[bool(apart[1])]
            # First, since such ranks' gradients also look as if they were not averaged.
            seen = found("gradient-sync", "start-apart", names=names, side=side, subject=names[0], rows=[row])
            self.plan.findings.insert(0, seen)
        a, b = self._histories
        if a.same_inputs and b.same_inputs and all(a.same_inputs) != all(b.same_inputs):
            self._report(found("data-order", "shared-examples", side=context.sides[all(b.same_inputs)]))
        if a.same_states and b.same_states and all(a.same_states) != all(b.same_states):
            self.plan.leave(f"that all ranks of {context.sides[all(b.same_states)]} draw the same random numbers")

    def _follow(self, pair: Pair) -> None:
        (a, b), plan = pair.sides, self.plan
        own = self._for_rank(pair)
        own.window_lengths[b.updates - 1 :] = [len(b.update.micro)]
        if given := _allowed_settings(pair):
            own.given.setdefault(b.updates, []).extend(given)
        if a.update.unusual or b.update.unusual:
            plan.obstruct("it needs an optimizer's step, outside backward, to put one run back on the other")
        if extra := unpaired(pair):
            side, other, number = extra
            plan.obstruct(
                f"{UNMATCHED}: {side.who} trains {side.name(number)} "
                f"({side.tensors[number].layout}), and {other.who} has nothing like it"
            )

    def _update(self, pair: Pair, averaged_late: bool) -> None:
        (a, b), plan, own = pair.sides, self.plan, self._for_rank(pair)
        self._follow(pair)
        if averaged_late:  # By hand, after backward, or not at all.
            own.raw_gradients = False
        if not any(each.cause == "gradient-sync" for each in plan.findings) and (seen := averaging(pair)):
            self._report(seen.but(update=a.updates))
        for place, (mine, theirs) in enumerate(zip(a.update.micro, b.update.micro, strict=False), 1):
            if not (mine.calls and theirs.calls):
                continue
            if self._swaps and not (mine.batches and theirs.batches):
                own.inline[f"{a.updates}-{place}"] = [(a.number, f"{a.updates}-{place}", 0, 1, 1)]
            if bool(mine.modes.eval) != bool(theirs.modes.eval):
                own.other_mode.append(a.updates)
            if mine.rng and theirs.rng and mine.rng != theirs.rng:
                plan.neutralise("rng", a.updates, "another random state, and so other dropout masks")
            if len(mine.batches) == len(theirs.batches):
                own.batches.update(_keys(mine.batches, theirs.batches))
                if agree(mine.batch_fields(), theirs.batch_fields()):
                    continue
                indices = [[batch.indices for batch in each.batches] for each in (mine, theirs)]
                if pair.context.outcome.allowances and all(indices[0]) and indices[0] == indices[1]:
                    plan.neutralise("data-content", a.updates, "other values in the same examples")
                else:
                    plan.neutralise("data-order", a.updates, "another order of examples, or another split among ranks")

    def _evaluation(self, context: Context, pairs: Pairs) -> None:
        mine, theirs = (listed_batches(run.evaluations) for run in context.runs)
        update = max((record.update for run in context.runs for record in run.evaluations), default=0)
        if not (mine and theirs and update):
            return
        (indices_a, examples_a), (indices_b, examples_b) = _evaluated(mine), _evaluated(theirs)
        if examples_a != examples_b and (not indices_a or indices_a != indices_b):
            row = ["distinct examples", len(indices_a or examples_a), len(indices_b or examples_b)]
            self._report(found("evaluation", "examples", update=update, rows=[row]))
            return
        listed = {pair: [listed_batches([side.evaluation]) for side in pair.sides] for pair in pairs.values()}
        if all(len(x) == len(y) for x, y in listed.values()):
            for pair, (x, y) in listed.items():
                self._for_rank(pair).batches.update(_keys(x, y))
            if examples_a == examples_b:
                self.plan.same_examples.add(update)

    def _same_start(self, pair: Pair, number: int) -> bool:
        return pair.a.tensors[number].digest == pair.b.tensors[pair.tensors[number]].digest

    def _tensors(self, pair: Pair) -> None:
        (a, b), plan = pair.sides, self.plan
        unproven = []
        for number, other in pair.tensors.items():
            mine, theirs = a.tensors[number], b.tensors[other]
            late = bool(mine.seen or theirs.seen) and number not in a.trained
            if late:
                self._for_rank(pair).keeps.append(other)
            if late and mine.digest != theirs.digest and mine.kind == "parameter" and pair.context.format_1:
                plan.leave(f"how {mine.model} got its weights, since it first shows itself after training has begun")
            if self._same_start(pair, number) or mine.kind == "cache" or late:
                continue
            drawn = all(map(_was_drawn, pair.context.runs, (mine, theirs))) or pair.context.format_1
            if mine.layout.partition("[")[2] != theirs.layout.partition("[")[2]:
                plan.obstruct(
                    f"{UNMATCHED}: {a.name(number)} is {mine.layout} in {a.who}, and {theirs.layout} in {b.who}"
                )
            elif mine.loaded != theirs.loaded:
                loads, draws = pair.ordered(mine.loaded)
                self._report(
                    found("initial-weights", "not-drawn", loads=[loads.who], side=draws.who, subject=a.name(number))
                )
            elif mine.loaded and not (_is_a_copy(mine, a) or _is_a_copy(theirs, b)):
                self._report(found("initial-weights", "not-drawn", loads=[a.who, b.who], subject=a.name(number)))
            elif not drawn and mine.kind == "parameter" and number not in a.trained and other not in b.trained:
                self._report(found("initial-weights", "not-drawn", loads=[], subject=a.name(number)))
            else:
                plan.neutralise("initial-weights", 1, "another draw of the starting weights")
                plan.redrawn.append(a.name(number))
                unproven += [] if drawn else [a.name(number)]
        if unproven:
            plan.leave(f"whether {some(unproven)} were drawn or loaded: only their distribution was compared")

    def _epochs(self, context: Context) -> None:
        plan, runs = self.plan, context.runs
        a, b = (history.epochs.finish(run.stopped) for history, run in zip(self._histories, runs, strict=True))
        plan.by_content = epochs.stored_in_another_order(a, b)
        if epochs.are_random_streams(a, b):
            plan.leave("which examples the streams hold: no value comes twice, so only distributions were compared")
            for own in plan.ranks.values():
                own.random_stream = True
        if seen := epochs.order_fault(a, b, context.sides) or epochs.other_odds(a, b, plan):
            self._report(seen)
        starts = [[epoch.update for epoch in side] + [run.updates + 1] for side, run in ((a, runs[0]), (b, runs[1]))]
        parted = [min(x, y) for x, y in zip(*starts, strict=False) if x != y]
        if parted and any(x.batches != y.batches or x.update != y.update for x, y in zip(a, b, strict=False)):
            plan.in_step_until = parted[0] - 1
        if a and b and not (a[0].whole and b[0].whole):
            plan.leave("whether the first epoch covers the same examples: replay ended inside it")
        if a and b and min(len(a), len(b)) < 2 and any(run.stopped for run in runs):
            plan.leave("whether each epoch is shuffled afresh: replay ended before the second")
