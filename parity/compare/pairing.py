"""What is held against what, update by update, and what it means when the runs cannot be lined up."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from parity.compare.context import Context, ReplayPlan, ResumePoint
from parity.compare.counterparts import Counterparts
from parity.compare.evidence import found
from parity.compare.outcome import Doubt, Neutralised, Outcome
from parity.compare.pairs import Pair, PairOfParts
from parity.compare.resume_point import follow
from parity.compare.runs import Run
from parity.compare.stages.weights import not_restored
from parity.trace.format import combine, hexed
from parity.trace.reader import Trace
from parity.trace.schema import Values

Pairs = dict[int, Pair]


@dataclass
class RankWithRank:
    limit: int | None = None
    """Only so many updates, from the start."""
    plan: ReplayPlan | None = None
    resume_point: ResumePoint | None = None
    offset: int = 0
    """These three are as in `Context`."""
    by_rank: ClassVar[bool] = True
    """Whether a finding lies on certain ranks, and bits are compared."""

    def runs(self, a: Trace, b: Trace, labels: tuple[str, str]) -> tuple[Run, Run]:
        return Run(a, labels[0], self.limit), Run(b, labels[1], self.limit)

    def pairs(self, context: Context) -> Pairs:
        a, b = context.runs
        return {number: Pair(rank, b.ranks[number], context) for number, rank in a.ranks.items() if number in b.ranks}

    def walk(self, context: Context, pairs: Pairs) -> Iterator[Pairs]:
        """Move both runs on, to their ends. Yields at each update the pairs to check: none, once the runs part."""
        while any([run.advance() for run in context.runs]):  # noqa: C419 (both must advance)
            context.update += 1
            for run in context.runs if any(run.unread for run in context.runs) else ():
                run.leave_unread()
            if not context.parted and (rank := self._ended(context, pairs)) is not None:
                context.parted = context.update, rank
            yield {} if context.parted else {number: pair for number, pair in sorted(pairs.items()) if pair.b.current}

    def _ended(self, context: Context, pairs: Pairs) -> int | None:
        """A rank that makes this update in only one run."""
        mine, theirs = ({rank.number for rank in run.active} for run in context.runs)
        return min(mine ^ theirs, default=None)

    def finish(self, context: Context) -> None:
        """Called once every stage has been judged."""


@dataclass
class Replayed(RankWithRank):
    neutralises: bool = True
    """Whether differences of seed are taken out, or only those that the user has allowed."""

    def finish(self, context: Context) -> None:
        assert self.plan
        outcome = context.outcome
        for each in [] if self.neutralises else outcome.events(Neutralised):
            cause = "rng" if each.cause == "augmentation" else each.cause
            seen = found(cause, "seed", what=each.evidence, side=context.sides[1], update=each.update)
            for subject in self.plan.redrawn if cause == "initial-weights" else [None]:
                if not context.excuses(seen.but(subject=subject)):
                    outcome.add(context.placed(seen.but(subject=subject)))
        if outcome.obstacle:
            known = [context.placed(each).but(ranks=list(context.runs[0].ranks)) for each in self.plan.findings[:1]]
            outcome.doubt(f"Replay is not possible: {outcome.obstacle}.", instead=known)


def _key_alike(pair: Pair, values: Values | None, changed_only: bool) -> None:
    """A joint digest knows a tensor by its starting value. Give the resumed run's those of the whole run."""
    if values is None or values.detail is None:
        return
    starts = {other: pair.a.tensors[number].digest for number, other in pair.tensors.items()}
    summaries = values.detail.summaries().items()
    both = ((int(starts.get(number, pair.b.tensors[number].digest), 16), now) for number, (now, _) in summaries)
    values.digest = hexed(sum(combine(start, now) for start, now in both if not (changed_only and start == now)))


def _cannot_resume(outcome: Outcome, point: ResumePoint) -> None:
    if (obstacle := point.obstacle or outcome.obstacle) and not any(run.problem() for run in outcome.runs):
        outcome.obstruct(obstacle)
        outcome.doubt(outcome.runs[1].tell(obstacle), Doubt.INCOMPLETE, instead=[])


class Resumed(RankWithRank):
    """Update N + k of a whole run, against update k of one that resumes after N."""

    def runs(self, a: Trace, b: Trace, labels: tuple[str, str]) -> tuple[Run, Run]:
        assert self.resume_point
        return Run(a, labels[0], self.limit), Run(b, labels[1], self.limit, self.resume_point.update)

    def walk(self, context: Context, pairs: Pairs) -> Iterator[Pairs]:
        point, whole = self.resume_point, context.runs[0]
        assert point
        while context.update < point.update and whole.advance():
            context.update += 1
            for rank in whole.active:
                follow(point.values.setdefault(rank.number, {}), rank)
                point.saves.update({saved.file: saved for saved in rank.saves})
            yield {}
        for current in super().walk(context, pairs):
            for pair in current.values():
                if pair.a.updates == point.update + 1:
                    point.saves.update({saved.file: saved for saved in pair.a.saves})
                if pair.b.optimizer.steps == 1:
                    pair.b.optimizer.steps, pair.b.optimizer.taken_up = pair.a.optimizer.steps, pair.b.updates
                _key_alike(pair, pair.b.update.gradients, changed_only=False)
                _key_alike(pair, pair.b.update.weights, changed_only=True)
                _key_alike(pair, pair.b.update.buffers, changed_only=True)
            yield current
        for pair in pairs.values():
            if pair.b.end and not pair.b.cut:  # Past the limit, its end may hold tensors that were never read.
                _key_alike(pair, pair.b.end.weights, changed_only=True)

    def finish(self, context: Context) -> None:
        assert self.resume_point
        context.outcome.resumed_after = self.resume_point.update if self.resume_point.exact else None
        _cannot_resume(context.outcome, self.resume_point)


@dataclass
class GlobalBatch(RankWithRank):
    """Each update as a whole, on any numbers of ranks. Pairs serve for what every rank has alike, such as settings."""

    counterparts: Counterparts | None = None
    by_rank = False

    def _pairs_of_parts(self, context: Context, counterparts: Counterparts) -> Iterator[Pair]:
        """Each rank of the second run, with as many of the first as it takes to meet all its tensors."""
        a, b = context.runs
        for number, rank in b.ranks.items():
            met: set[int] = set()
            for other in sorted(a.ranks.values(), key=lambda each: each.number != number):
                if not met.issuperset(common := counterparts.between(other.number, number).values()):
                    met.update(common)
                    yield PairOfParts(other, rank, context, counterparts)

    def pairs(self, context: Context) -> Pairs:
        a, b = context.runs
        if self.counterparts and self.counterparts.split and self.counterparts.tensors:
            return dict(enumerate(self._pairs_of_parts(context, self.counterparts)))
        return {n: Pair(a.ranks.get(n, a.first), rank, context) for n, rank in b.ranks.items()} if a.first else {}

    def _ended(self, context: Context, pairs: Pairs) -> int | None:
        ended = (rank.number for run in context.runs for rank in run.ranks.values() if not rank.current)
        return min(ended, default=None if pairs else 0)

    def finish(self, context: Context) -> None:
        outcome = context.outcome
        if self.resume_point:
            _cannot_resume(outcome, self.resume_point)
        if not self.offset:
            return
        # The second run was given the first one's weights, which a resumed run should have had by itself.
        outcome.resumed_after = self.offset
        names = [each.subject for each in outcome.found if each.cause == "initial-weights" and each.subject]
        if names := list(dict.fromkeys(names + (self.plan.redrawn if self.plan else []))):
            lost = not_restored(self.offset, names, outcome.covered.tensors)
            outcome.add(context.placed(lost.but(displaces=lambda known: known.cause == lost.cause)))
