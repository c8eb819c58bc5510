"""Reads two traces side by side, once, and puts each update through the table of stages."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, Protocol

from parity.compare.allowances import Allowance
from parity.compare.circumstances import add_circumstances
from parity.compare.closeness import LAST_BITS, Envelope, Tolerance
from parity.compare.comparison import Comparison
from parity.compare.context import Context
from parity.compare.curves import Curves
from parity.compare.depth import Depth, FirstCause
from parity.compare.evidence import Found
from parity.compare.floor import Floor
from parity.compare.pairing.micro import micro_batches
from parity.compare.pairing.pair import Pair
from parity.compare.pairing.ranks import Pairing, Pairs, RankWithRank
from parity.compare.runs import Run
from parity.compare.table import ANY_CAUSE, STAGES, By, On, Replay, Stage, When
from parity.compare.warnings import Health
from parity.errors import UsageError
from parity.trace.reader import Trace

_BY_SKETCHES = Tolerance(rtol=1e-5)
"""Two schemes round the sketch of one tensor differently."""


class Watcher(Protocol):
    """Learns something else from the same reading."""

    def watch(self, context: Context, pairs: Pairs) -> None:
        """Called at each update."""

    def finish(self, context: Context, pairs: Pairs) -> None:
        """Called once both runs are read to their ends."""


class _Judge:
    def __init__(self, context: Context, depth: Depth) -> None:
        self.context, self.depth = context, depth
        self.broken: str | None = None
        self.latent: list[Found] = []
        by = By.FLOOR if context.floor else By.BITS | By.JOIN if context.join else By.BITS
        stages = [stage for stage in STAGES if by & stage.by]
        stages = [stage for stage in stages if not (context.alignment and stage.replay is Replay.ALONE)]
        self.plan = {
            when: [(on, list(group)) for on, group in groupby((s for s in stages if s.when is when), lambda s: s.on)]
            for when in When
        }

    def report(self, found: Found, pair: Pair | None = None) -> None:
        context, distance = self.context, found.evidence.distance
        found.detailed, found.resumed = context.both_current, context.join is not None
        if found.evidence.latent:
            self.latent.append(found)
            return
        if pair and found.detailed and not (context.floor or context.join) and found.cause not in context.causes:
            add_circumstances(found, pair)
        found.ranks = found.ranks or list(context.runs[0].ranks)
        if context.floor:  # It is about whole updates, and has allowed for what the set-up can do.
            found.ranks = []
        elif distance is not None:
            found.setup = context.setup_differences()
            found.setup_explains = bool(found.setup) and distance < LAST_BITS and not context.closeness
        context.findings = self.depth.add(context.findings, found)

    def explain(self) -> None:
        """Something differs, so what was latent counts. It takes the place of whatever it alone explains."""
        explained = ("forward", "loss", "evaluation", "weight-average", "saved-weights")
        kept = [f for f in self.context.findings if f.cause not in explained and not f.evidence.after_training]
        self.context.findings = self.depth.add(kept, self.latent[0])

    def judge(self, when: When, pairs: Pairs, update: int) -> None:
        if not self.depth.wants(self.context.findings, update):
            return
        try:
            self._judge(when, pairs, update)
        except UsageError:
            raise
        except Exception as error:  # A broken check must not pass for agreement.
            problem = f"Parity failed to compare update {update}: {error!r}. Please report it, with both traces."
            self.broken = self.broken or problem

    def _subjects(self, on: On, pairs: Pairs) -> Iterable[Mapping[int, Any]]:
        if on is On.MICRO:
            return micro_batches(pairs)
        return [pairs] if on is On.RANK else [{0: self.context}]

    def _judge(self, when: When, pairs: Pairs, update: int) -> None:
        differing: set[str] = set()
        for on, stages in self.plan[when]:
            earlier = frozenset(differing)
            for subjects in self._subjects(on, pairs):
                here = set(earlier)
                for stage in stages:
                    if self._can_judge(stage, subjects, here) and (found := self._check(stage, subjects, update, here)):
                        here.update([] if found.evidence.latent else [stage.name])
                        if not (stage.by_epoch and self._out_of_step(update)):
                            self.report(found, pairs.get(found.rank))
                        if self.depth.stops_at_first:
                            return
                differing |= here

    def _can_judge(self, stage: Stage, subjects: Mapping[int, Any], differing: set[str]) -> bool:
        context, causes = self.context, self.context.causes
        if context.join and context.findings and stage.by is not By.JOIN:
            return False
        if differing.intersection(stage.depends) and not (stage.unless and all(map(stage.unless, subjects.values()))):
            if stage.unchecked and context.alignment:
                context.alignment.leave(stage.unchecked)
        elif not (causes and stage.follows) or (ANY_CAUSE not in stage.follows and causes.isdisjoint(stage.follows)):
            return True
        if context.spreading and not stage.unchecked:
            context.unjudged[stage.name] = None
        return False

    def _out_of_step(self, update: int) -> bool:
        """Epochs of other lengths shift windows and per-epoch schedules, which is a consequence and not a cause."""
        until = self.context.alignment.in_step_until if self.context.alignment else None
        return until is not None and update >= max(until, 2) and "data-order" in self.context.causes

    def _check(self, stage: Stage, subjects: Mapping[int, Any], update: int, differing: set[str]) -> Found | None:
        """The first check that objects on any rank, with every rank on which it does. An allowed difference is none."""
        self.context.enter(update, stage.name)
        for check in stage.checks:
            objections = {rank: evidence for rank, subject in subjects.items() if (evidence := check(subject))}
            for rank, evidence in list(objections.items()):
                if self.context.excuses(evidence):
                    differing.update([] if objections.pop(rank).given else [stage.name])
            if objections:
                rank, evidence = next(iter(objections.items()))
                if stage.on is On.RUNS:
                    return Found(evidence, self.context.sides, evidence.update or update, evidence.rank)
                ranks = [other for other in objections if objections[other].cause == evidence.cause]
                return Found(evidence, self.context.sides, update, rank, ranks)
        return None


def compare(
    a: Trace,
    b: Trace,
    closeness: Tolerance | Envelope | Floor | None = None,
    pairing: Pairing | None = None,
    depth: Depth | None = None,
    labels: tuple[str, str] | None = None,
    watchers: Sequence[Watcher] = (),
    allowances: Sequence[Allowance] = (),
) -> Comparison:
    """By default: exactly, rank with rank, up to the first cause."""
    labels = labels or (a.manifest.label, b.manifest.label)
    if labels[0] == labels[1]:
        labels = f"{labels[0]} (A)", f"{labels[1]} (B)"
    pairing = pairing or RankWithRank()
    runs = (
        Run(a, labels[0], pairing.limit),
        Run(b, labels[1], pairing.limit, pairing.join.update if pairing.join else 0),
    )
    floor = closeness if isinstance(closeness, Floor) else None
    envelope = closeness if isinstance(closeness, Envelope) else None
    tolerance = closeness if isinstance(closeness, Tolerance) else Tolerance()
    context = Context(runs, tolerance, pairing.alignment, floor, pairing.join, allowances, envelope)
    if a.scheme != b.scheme and not floor:
        context.closeness = tolerance or _BY_SKETCHES
        context.note("schemes", "The traces digest tensors by two schemes, so only sketches are compared.")
    judge, curves, health = _Judge(context, depth or FirstCause()), Curves(), [Health(run) for run in runs]
    pairs = pairing.pairs(context)

    for found in pairing.alignment.findings if pairing.alignment else ():
        if not context.excuses(found.evidence):
            judge.report(found)
    judge.judge(When.START, pairs, 1)
    for current in pairing.walk(context, pairs):
        if current and context.update > context.joined + 1:  # An evaluation before any training is a sanity check.
            judge.judge(When.BETWEEN, current, context.update - 1)
        if current:
            judge.judge(When.UPDATE, current, context.update)
        for watcher in (curves, *watchers):
            watcher.watch(context, pairs)
        for each in health:
            each.watch()
    for watcher in (curves, *watchers):
        watcher.finish(context, pairs)

    problems = [run.tell(problem) for run in runs if (problem := run.problem())]
    if not problems and not judge.broken:
        if context.parted and not min(runs, key=lambda run: run.updates).halted:
            judge.judge(When.PARTED, pairs, context.update)
        elif (context.update or context.inference) and not any(run.halted or run.cut for run in runs):
            if not context.update:
                judge.judge(When.INFERENCE, pairs, 0)
            elif not any(run.stopped for run in runs):
                judge.judge(When.BETWEEN, pairs, context.update)
            judge.judge(When.EXIT, pairs, context.update)
    if judge.latent and context.findings:
        judge.explain()
    if context.join and context.join.obstacle and not problems:
        problems, context.findings = [runs[1].tell(context.join.obstacle)], []
    for pair in pairs.values():
        pair.count_tensors()
    if judge.broken:
        problems.append(judge.broken)
    warnings = [found for each in health for found in each.warnings()]
    furthest = curves.furthest() if context.findings and not floor else []
    return Comparison(context, problems, warnings, curves.points, furthest)
