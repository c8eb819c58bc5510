"""What the checks of one comparison have in common, and what a mode may know beforehand of how its runs line up."""

from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from parity.compare.comparators import Comparator
from parity.compare.evidence import Evidence, Sides
from parity.compare.outcome import PASSES, Excused, Neutralised, Outcome, Reach
from parity.compare.runs import Run
from parity.compare.sketches import LAST_BITS, Sketch, Tolerance
from parity.trace.checks import Check
from parity.trace.format import Summary
from parity.trace.plan import RankPlan
from parity.trace.schema import Saved

T = TypeVar("T")
_RESTORED = ("learning-rate", "optimizer", "run-length")
"""What a run that resumes on another layout is not given from the tape, and so must have restored itself."""


@dataclass
class ReplayPlan:
    """How a second run is to follow the tape of a first, and what was seen as each went by itself."""

    ranks: dict[int, RankPlan] = field(default_factory=dict)
    findings: list[Evidence] = field(default_factory=list)
    """Faults that replay would hide."""
    neutralised: dict[str, Neutralised] = field(default_factory=dict)
    not_covered: dict[str, None] = field(default_factory=dict)
    redrawn: list[str] = field(default_factory=list)
    """The tensors that start from another draw."""
    by_content: bool = False
    """Whether the data sets hold their examples under other indices."""
    same_examples: set[int] = field(default_factory=set)
    """The updates after which both runs evaluate the same examples."""
    in_step_until: int | None = None
    """The last update at which both runs are in the same epoch, if their epochs have other lengths."""
    obstacle: str | None = None
    """Why the second run cannot follow the first."""
    checks: list[Check] = field(default_factory=list)
    """What the second run found of its own values, as it followed this plan."""
    random_evaluation: bool = False
    """Whether it then evaluated other inputs than it had by itself."""

    def only_the_weights(self) -> "ReplayPlan":
        """For a second run that needs nothing of the first: it keeps its own examples and random state."""
        own = (replace(each, resharded={}, inline={}, given={}, random_state=False) for each in self.ranks.values())
        return ReplayPlan(dict(zip(self.ranks, own, strict=True)))

    def obstruct(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def neutralise(self, cause: str, update: int, evidence: str) -> None:
        self.neutralised.setdefault(cause, Neutralised(cause, update, evidence))

    def leave(self, what: str) -> None:
        self.not_covered[what] = None

    def tell(self, outcome: Outcome) -> None:
        """Add what it takes out, and what it leaves unchecked."""
        for cause, each in self.neutralised.items():
            outcome.add(each, cause)
        for what in self.not_covered:
            outcome.leave(what, Reach.REPLAY)
        if any(check.what == "copies" and not check.row for check in self.checks):
            what = "moving averages and other copies of the weights that are sharded, or that only the first run keeps"
            outcome.leave(what, Reach.REPLAY)

    @property
    def augments_alike(self) -> bool:
        """Whether the same seeds gave the same values in every batch with a random field."""
        return {check.what for check in self.checks} & {"same draws", "other draws"} == {"same draws"}


@dataclass
class ResumePoint:
    """Where a resumed run takes up a whole one."""

    update: int = 0
    """The whole run's last before the resumed one's first."""
    exact: bool = False
    """Whether any trained tensor starts with that update's very bits. If not, it is only the nearest."""
    obstacle: str | None = None
    """Why the runs cannot be compared from there."""
    moving: set[int] = field(default_factory=set)
    """The whole run's parameters that change outside any optimizer, as an average's do."""
    slots: list[str] = field(default_factory=list)
    """Of its optimizers' state."""
    values: dict[int, dict[int, Summary]] = field(default_factory=dict)
    """By rank: its tensors after that update."""
    saves: dict[str, Saved] = field(default_factory=dict)
    """The latest of each file that it has saved by then."""


@dataclass
class Context:
    outcome: Outcome
    comparator: Comparator
    plan: ReplayPlan | None = None
    """Given if the second run followed a tape of the first."""
    resume_point: ResumePoint | None = None
    """Given if the second run resumes the first, and is given nothing of it."""
    offset: int = 0
    """Updates that both traces leave out at their start."""

    update: int = 0
    parted: tuple[int, int] | None = None
    """The first update that only one run makes, and the rank."""
    edited_apart: bool = False
    """Whether the runs have changed their weights differently after a step."""
    spreading: set[str] = field(default_factory=set)
    """The causes that were allowed, and that other stages may follow..."""
    unjudged: dict[str, None] = field(default_factory=dict)
    """...and the stages that were passed over for that."""
    tolerance: Tolerance = field(default_factory=Tolerance)
    """The comparator's, at the stage that is being judged."""
    _stage: tuple[int, str] = (0, "")
    _memories: dict[type, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.runs: tuple[Run, Run] = self.outcome.runs
        self.sides: Sides = self.outcome.sides
        self.format_1 = self.outcome.format_1
        self.tolerance = self.comparator.tolerance

    def memory(self, kind: type[T]) -> T:
        """Where a stage keeps what it must know at a later update."""
        if kind not in self._memories:
            self._memories[kind] = kind()
        kept: T = self._memories[kind]
        return kept

    @property
    def inference(self) -> bool:
        """Whether both were recorded as scripts that only predict."""
        return all(run.trace.manifest.inference for run in self.runs)

    @property
    def widened_baseline(self) -> bool:
        """Whether the first run is a portable baseline's widened one, which no hardware rounds by much."""
        return self.runs[0].trace.manifest.widened

    @property
    def causes(self) -> set[str]:
        return {each.cause for each in self.outcome.found} | self.spreading

    @property
    def resumed_after(self) -> int:
        """The updates that only the first run makes, before the second resumes it."""
        return self.resume_point.update if self.resume_point else 0

    @property
    def epochs_parted(self) -> bool:
        """Whether epochs of other lengths have been reported. They shift evaluations and the run's end."""
        shifted = self.plan is not None and self.plan.in_step_until is not None
        return shifted and bool(self.causes & {"data-order", "accumulation"})

    def placed(self, evidence: Evidence, update: int = 1) -> Evidence:
        """With what its words need to know of this comparison."""
        resumed = evidence.resumed or bool(self.resume_point or (self.offset and evidence.cause in _RESTORED))
        update = (evidence.update or update) + self.offset
        return evidence.but(update=update, sides=self.sides, format_1=self.format_1, resumed=resumed)

    def excuses(self, evidence: Evidence) -> bool:
        """Whether the user intends this difference. If so, it is noted as allowed."""
        allowances = () if evidence.unexplained else self.outcome.allowances  # Its true cause may be another.
        allowance = next((each for each in allowances if each.covers(evidence.cause, evidence.subject)), None)
        if allowance is None:
            return False
        topic = allowance, evidence.subject if evidence.given else None, None if evidence.given else evidence.pattern
        self.outcome.add(Excused(allowance, self.placed(evidence, max(1, self.update))), topic)
        if allowance.spreads and not evidence.given:
            self.spreading.add(evidence.cause)
        return True

    def neutralise(self, cause: str, evidence: str) -> None:
        self.outcome.add(Neutralised(cause, self.update, evidence), cause)

    def note(self, topic: str, text: str) -> None:
        """A difference that changed nothing."""
        self.outcome.note(text, PASSES, topic)

    def leave(self, what: str, topic: str | None = None, one_sided: bool = False, note: str | None = None) -> None:
        self.outcome.leave(what, Reach.VALUES, topic, one_sided)
        if note:
            self.outcome.note(note, PASSES, topic or what, restates=True)

    def leave_replaced(self, what: str) -> None:
        """For what goes unchecked because the second run was given the first one's."""
        self.outcome.leave(what, Reach.REPLAY)

    def failed_check(self, what: str) -> tuple[str, str, str] | None:
        """Its row, if the second run found at this update that its own are not those on the tape."""
        checks = self.plan.checks if self.plan else ()
        return next((each.row for each in checks if (each.what, each.update) == (what, self.update) and each.row), None)

    def enter(self, update: int, stage: str) -> None:
        self._stage, self.tolerance = (update, stage), self.comparator.at(update, stage)

    def close(self, a: Sketch, b: Sketch, count: int = 1, floor: float = 0.0) -> bool:
        """Whether the comparator takes two tensors with other bits for the same."""
        allowed = self.tolerance.allows(a, b, count, floor)
        if allowed:
            self.tolerate(self.tolerance.needed(a, b, count, floor))
        return allowed

    def tolerate(self, distance: float | None = None) -> None:
        """Let other bits pass."""
        self.outcome.agreement, gaps = self.comparator.verdict, self.outcome.tolerated
        if distance is not None:
            gaps[self._stage] = max(distance, gaps.get(self._stage, 0.0))

    @property
    def inexact(self) -> bool:
        return self.outcome.agreement != "identical"

    def by_the_setup(self, distance: float | None) -> float | None:
        """The distance, if other hardware or threads could explain it."""
        small = distance is not None and distance < LAST_BITS
        return distance if small and not self.format_1 and self.outcome.setup_differences() else None
