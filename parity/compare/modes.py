"""The ways to compare two runs. Each is a pairing, a comparator and a list of stages."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from parity.compare.comparators import Comparator, Scoring
from parity.compare.context import ReplayPlan, ResumePoint
from parity.compare.counterparts import Counterparts
from parity.compare.explainers import circumstances
from parity.compare.pairing import GlobalBatch, RankWithRank, Replayed, Resumed
from parity.compare.sketches import Tolerance
from parity.compare.table import ANY_FINDING, STAGES, Checks, Stage

Judged = list[tuple[Stage, Checks]]


@dataclass(frozen=True)
class Mode:
    pairing: RankWithRank
    comparator: Comparator
    stages: Judged
    every_cause: bool = False
    """Whether to go on past the first cause, which needs stages that one difference does not all reach."""
    explainers: tuple[circumstances.Circumstance, ...] = (circumstances.events, circumstances.scalers)
    """Each may add to a finding what else differs where it shows."""


def _judged(names: Iterable[str], *kinds: str) -> Judged:
    """Those stages, each with the first of these kinds of checks that it has."""
    chosen = ((STAGES[name], [getattr(STAGES[name], kind) for kind in kinds]) for name in names)
    return [(stage, next(filter(None, checks))) for stage, checks in chosen if any(checks)]


_BY_RANK = [name for name in STAGES if name != "finite"]
"""The stage that is left out can differ only where an earlier one does."""


def plain(comparator: Comparator | Tolerance | None = None, limit: int | None = None) -> Mode:
    """Rank with rank, up to the first cause."""
    comparator = comparator if isinstance(comparator, Comparator) else Comparator(comparator)
    explainers = (*Mode.explainers, circumstances.loaders)
    return Mode(RankWithRank(limit), comparator, _judged(_BY_RANK, "plain"), explainers=explainers)


def beyond_rounding(limit: int | None = None, dtypes: bool = False) -> Mode:
    """Only what no other hardware could explain, however far two runs have drifted."""
    stages = _judged(STAGES if dtypes else (), "drifted") + _judged(("finite", "length"), "plain")
    return Mode(RankWithRank(limit), Comparator(), stages)


def replayed(plan: ReplayPlan, tolerance: Tolerance, neutralises: bool) -> Mode:
    """The second run was put back on the first one's tape after each stage."""
    pairing = Replayed(plan=plan, neutralises=neutralises)
    return Mode(pairing, Comparator(tolerance), _judged(_BY_RANK, "replayed", "plain"), every_cause=True)


def resumed(point: ResumePoint, tolerance: Tolerance, limit: int | None) -> Mode:
    """All that was not restored is listed. Only if that is nothing are the runs compared as any two are."""
    state = ("starting weights", "copies", "optimizer state", "learning rate", "settings", "precision")
    restored = _judged((*state, "random state", "batch"), "resumed")
    restored = [(stage, replace(checks, follows=("topology",))) for stage, checks in restored]
    others = [(stage, replace(checks, follows=(*checks.follows, ANY_FINDING))) for stage, checks in plain().stages]
    first = 1 + [stage.name for stage, _ in others].index("shards")
    stages = [*others[:first], *restored, *others[first:]]
    return Mode(Resumed(limit, resume_point=point), Comparator(tolerance), stages, every_cause=True, explainers=())


def resharded(point: ResumePoint) -> Mode:
    """What a resume onto another layout has lost, as far as that shows before any number is scored."""
    stages = _judged(("starting weights", "optimizer state", "batch"), "resharded")
    return Mode(GlobalBatch(resume_point=point), Comparator(), stages, every_cause=True, explainers=())


def equivalent(
    comparator: Scoring,
    plan: ReplayPlan | None = None,
    offset: int = 0,
    counterparts: Counterparts | None = None,
    widened: bool = False,
) -> Mode:
    """Each update whole, as `comparator` scores it. Only runs that are `widened` agree in what comes of training."""
    given = ("fresh start", "architecture", "trained tensors", "batch", "dropout", "averaging", "edits")
    scored = ("forward", "loss", "backward", "clipping", "learning rate", "settings", "step", "buffers", "length")
    results = ("evaluation", "saved files", "the rest", "metrics") if widened and not comparator.parted else ()
    stages = _judged((*given, *scored, "copies", *results), "whole", "plain")
    pairing = GlobalBatch(plan=plan, offset=offset, counterparts=counterparts)
    return Mode(pairing, comparator, stages, every_cause=True, explainers=())
