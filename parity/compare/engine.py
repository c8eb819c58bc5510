"""Reads two traces side by side, once, and puts each update through the stages of a mode."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby, takewhile
from typing import Any, Protocol

from parity.compare import coverage, modes
from parity.compare.allowances import Allowance
from parity.compare.causes import CAUSES
from parity.compare.context import Context
from parity.compare.curves import Curves
from parity.compare.evidence import Evidence
from parity.compare.explainers.circumstances import with_the_setup
from parity.compare.health import Health
from parity.compare.modes import Mode
from parity.compare.outcome import Excused, Outcome, Warned, unexplained
from parity.compare.pairing import Pairs, RankWithRank
from parity.compare.pairs import GlobalUpdate, MicroPair, Pair
from parity.compare.table import ANY_CAUSE, ANY_FINDING, GRID, OF_A_FORWARD_PASS, STAGES, Checks, On, Stage, When
from parity.console import plural
from parity.errors import UsageError
from parity.trace.reader import Trace
from parity.trace.schema import Values

Subjects = Mapping[int, Any]
"""What a check is given, by rank."""


class Watcher(Protocol):
    """Learns something else from the same reading."""

    def watch(self, context: Context, pairs: Pairs) -> None:
        """Called at each update."""

    def finish(self, context: Context, pairs: Pairs) -> None:
        """Called once both runs are read to their ends."""


def _agreed(seen: Evidence, stage: Stage | None, pair: Pair | None, first_cause: bool) -> str:
    """What was compared before a finding, and is the same. With several causes, that is known of none."""
    if not (stage and seen.update) or seen.cause == "leftover-files":
        return ""
    if seen.after_training and not seen.resumed:
        return "Every update agrees."
    if not first_cause or seen.pattern == "later":
        return ""
    if seen.cause in ("evaluation", "saved-weights"):
        return f"Training agrees for {plural(seen.update, 'update')}."
    # A check may name the cause of an earlier stage or of a later one. Only what lies before both is known.
    before = takewhile(lambda each: each.name not in (stage.name, CAUSES[seen.cause].stage), STAGES.values())
    updates = [side.current for side in pair.sides if side.current] if pair else []
    unseen: tuple[str, ...] = (
        () if all(micro.calls for update in updates for micro in update.micro) else OF_A_FORWARD_PASS
    )
    unseen += ("weights",) if len({update.edited for update in updates}) > 1 else ()
    unseen += ("weights", "gradients") if any(update.unread for update in updates) else ()
    words = [word for each in before for word in each.agrees if word not in unseen]
    if words and seen.cause != "run-length":
        listed = f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else words[0]
        return f"{listed.capitalize()} agree up to here."
    what = "Training" if seen.cause == "run-length" else "Everything"
    return f"{what} agrees for {plural(seen.update - 1, 'update')}." if seen.update > 1 else ""


def _after_unread(seen: Evidence, stage: Stage | None, context: Context) -> Evidence:
    """Under --every, what shows first may be the consequence of a step that was not read."""
    since = min(filter(None, (run.unread_since for run in context.runs)), default=None)
    in_the_update = stage and stage.plain and stage.plain.when is When.UPDATE
    if not since or since > seen.update or (since == seen.update and in_the_update):
        return seen
    if seen.distance is not None:  # Its own words would say what was the same, or how it came about.
        seen = seen.but(pattern="after-unread")
    agreed = f"Weights and gradients agree at update {since - 1}, and were not read at each one after it."
    return seen.but(since=since, agreed=f"{agreed} What follows may be the consequence of a difference there.")


class _Judge:
    def __init__(self, context: Context, mode: Mode) -> None:
        self.context, self.outcome, self.mode = context, context.outcome, mode
        self.broken: str | None = None
        timed = {when: [each for each in mode.stages if each[1].when is when] for when in When}
        self._groups = {
            when: [(on, list(group)) for on, group in groupby(stages, lambda each: each[1].on)]
            for when, stages in timed.items()
        }

    def report(self, seen: Evidence, stage: Stage | None = None, pair: Pair | None = None) -> None:
        context, outcome = self.context, self.outcome
        if seen.unexplained:
            outcome.note(unexplained(seen.unexplained))
        first_cause = not (outcome.every_cause or outcome.events(Excused))
        seen = _after_unread(seen, stage, context)
        with outcome.explaining():
            seen = seen if seen.since else seen.but(agreed=_agreed(seen, stage, pair, first_cause))
            if pair and not context.format_1 and seen.cause not in context.causes:
                seen = seen.but(own=(pair.a if seen.side == pair.a.who else pair.b).own)
                for explainer in self.mode.explainers if pair.a.current and pair.b.current else ():
                    seen = seen.explained(explainer(pair, seen))
        if self.mode.pairing.by_rank:
            seen = with_the_setup(seen.but(ranks=seen.ranks or list(context.runs[0].ranks)), context)
        outcome.add(seen if self.mode.pairing.by_rank else seen.but(ranks=[]))

    def judge(self, when: When, pairs: Pairs, update: int) -> None:
        first = None if self.outcome.every_cause else next(iter(self.outcome.found), None)
        if first and not (first.gives_way_to and update == first.update + 1):
            return
        try:
            self._judge(when, pairs, update)
        except UsageError:
            raise
        except Exception as error:  # A broken check must not pass for agreement.
            problem = f"Parity failed to compare update {update}: {error!r}. Please report it, with both traces."
            self.broken = self.broken or problem

    def _subjects(self, on: On, pairs: Pairs) -> Iterable[Subjects]:
        if on is On.MICRO:
            counts = {rank: min(len(side.update.micro) for side in pair.sides) for rank, pair in pairs.items()}
            places = range(max(counts.values(), default=0))
            return ({rank: MicroPair(pairs[rank], n) for rank in pairs if n < counts[rank]} for n in places)
        if on is On.WHOLE:
            scored = self.context.comparator.scores(self.context.update)
            return [{0: GlobalUpdate(self.context, scored)} if scored else {}]
        return [pairs if on is On.RANK else {0: self.context}]

    def _judge(self, when: When, pairs: Pairs, update: int) -> None:
        differing: set[str] = set()
        for on, stages in self._groups[when]:
            earlier = frozenset(differing)
            for subjects in self._subjects(on, pairs):
                here = set(earlier)
                for stage, checks in stages:
                    judged = self._can_judge(stage, checks, subjects, here)
                    if judged and (seen := self._check(stage, checks, subjects, update, here)):
                        here.update([] if seen.latent else [stage.name])
                        if not (stage.by_epoch and self._out_of_step(update)):
                            self.report(seen, stage, pairs.get(seen.rank))
                        if not self.outcome.every_cause:
                            return
                differing |= here

    def _can_judge(self, stage: Stage, checks: Checks, subjects: Subjects, differing: set[str]) -> bool:
        context, causes = self.context, self.context.causes
        if ANY_FINDING in checks.follows and self.outcome.found:
            return False
        if differing.intersection(checks.depends) and not (
            checks.unless and all(map(checks.unless, subjects.values()))
        ):
            if checks.unchecked and context.plan:
                context.leave_replaced(checks.unchecked)
        elif causes.isdisjoint(checks.follows) and not (causes and ANY_CAUSE in checks.follows):
            return True
        if context.spreading and not checks.unchecked:
            context.unjudged[stage.name] = None
        return False

    def _out_of_step(self, update: int) -> bool:
        """Epochs of other lengths shift windows and per-epoch schedules, which is a consequence and not a cause."""
        until = self.context.plan.in_step_until if self.context.plan else None
        return until is not None and update >= max(until, 2) and "data-order" in self.context.causes

    def _check(
        self, stage: Stage, checks: Checks, subjects: Subjects, update: int, differing: set[str]
    ) -> Evidence | None:
        """The first check that objects on any rank, with every rank on which it does. An allowed difference is none."""
        self.context.enter(update, stage.name)
        for detector in checks.detectors:
            objections = {rank: seen for rank, subject in subjects.items() if (seen := detector(subject))}
            for rank, seen in list(objections.items()):
                if self.context.excuses(seen):
                    differing.update([] if objections.pop(rank).given else [stage.name])
            for rank, seen in objections.items():
                ranks = [other for other in objections if objections[other].cause == seen.cause]
                return self.context.placed(seen if checks.on is On.RUNS else seen.but(rank=rank, ranks=ranks), update)
        return None

    def at_the_end(self, pairs: Pairs) -> None:
        context, runs = self.context, self.context.runs
        if context.parted and not min(runs, key=lambda run: run.updates).halted:
            self.judge(When.PARTED, pairs, context.update)
        elif (context.update or context.inference) and not any(run.halted or run.cut for run in runs):
            if context.update and not any(run.stopped for run in runs):
                self.judge(When.BETWEEN, pairs, context.update)
            self.judge(When.EXIT, pairs, context.update)


def _open(a: Trace, b: Trace, mode: Mode, labels: tuple[str, str] | None, allowances: Sequence[Allowance]) -> Context:
    labels = labels or (a.manifest.label, b.manifest.label)
    if labels[0] == labels[1]:
        labels = f"{labels[0]} (A)", f"{labels[1]} (B)"
    pairing, comparator = mode.pairing, mode.comparator if a.scheme == b.scheme else mode.comparator.across_schemes()
    assert type(pairing) is RankWithRank or not (a.manifest.every or b.manifest.every), "it needs every update"
    outcome = Outcome(pairing.runs(a, b, labels), mode.every_cause, allowances)
    context = Context(outcome, comparator, pairing.plan, pairing.resume_point, pairing.offset)
    if a.scheme != b.scheme and pairing.by_rank:
        context.note("schemes", "The traces digest tensors by two schemes, so only sketches are compared.")
    if pairing.plan:
        pairing.plan.tell(outcome)
    return context


def compare(
    a: Trace,
    b: Trace,
    mode: Mode | None = None,
    labels: tuple[str, str] | None = None,
    watchers: Sequence[Watcher] = (),
    allowances: Sequence[Allowance] = (),
    by_themselves: Outcome | None = None,
) -> Outcome:
    """By default: exactly, rank with rank, up to the first cause.

    Where the second run followed a tape, `by_themselves` is of the scripts as they ran without one. Warnings and final
    digests come from that, since they are about what each script really does.
    """
    mode = mode or modes.plain()
    context = _open(a, b, mode, labels, allowances)
    outcome, runs, pairs = context.outcome, context.runs, mode.pairing.pairs(context)
    judge, curves, health = _Judge(context, mode), Curves(), [Health(run) for run in runs if not by_themselves]
    last_common: tuple[Pair, Values, Values] | None = None

    for seen in context.plan.findings if context.plan else ():
        if not context.excuses(seen):
            judge.report(context.placed(seen))
    judge.judge(When.START, pairs, 1)
    for current in mode.pairing.walk(context, pairs):
        if current and context.update > context.resumed_after + 1:  # An evaluation before training is a sanity check.
            judge.judge(When.BETWEEN, current, context.update - 1)
        for pair in list(current.values())[:1]:
            judge.judge(When.UPDATE, current, context.update)
            if not pair.a.update.unread:
                last_common = pair, pair.a.update.weights, pair.b.update.weights
        both = [pair for pair in pairs.values() if pair.a.current and pair.b.current]
        curves.add(context.update, runs, {name for name, differs in GRID.items() if any(map(differs, both))})
        for watcher in watchers:
            watcher.watch(context, pairs)
        for each in health:
            each.watch()
    for watcher in watchers:
        watcher.finish(context, pairs)

    if coverage.vouch(outcome) and not judge.broken:
        judge.at_the_end(pairs)
    coverage.count_tensors(context, pairs.values() if mode.stages else ())
    if last_common and outcome.found and mode.pairing.by_rank:
        outcome.furthest = [gap for gap in last_common[0].gaps(*last_common[1:], weights=True)[:10] if gap.name]
    mode.pairing.finish(context)
    coverage.close(context, judge.broken)
    outcome.curves = curves.points
    if mode.pairing.by_rank:  # The other modes switch dropout off, so that none of their runs is a real one.
        outcome.final_digests = by_themselves.final_digests if by_themselves else coverage.final_digests(runs)
    warnings = [Warned(warning) for each in health for warning in each.warnings()]
    for warned in by_themselves.events(Warned) if by_themselves else warnings:
        outcome.add(warned)
    return outcome
