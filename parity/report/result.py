"""What a comparison returns to its user. `Finding` and `Result` are public."""

from dataclasses import asdict, dataclass, field
from typing import Any

from parity.compare.curves import Point
from parity.compare.evidence import SourceLine
from parity.compare.outcome import PASSES, Neutralised, Verdict

_NOT_IN_JSON = ("extra", "curves", "about", "restated", "by_seed", "by_layout")
EXIT_STATUS: dict[Verdict, int] = {"identical": 0, "close": 0, "equivalent": 0, "diverged": 1, "inconclusive": 3}


@dataclass
class Finding:
    """One cause of a difference, or one warning."""

    cause: str
    evidence: str
    fix: str = ""
    update: int = 1
    rank: int = 0
    ranks: list[int] = field(default_factory=list)
    """Every rank that shows it."""
    subject: str | None = None
    """The tensor, layer or setting."""
    values: list[list[Any]] = field(default_factory=list)
    """Rows of a name and the two sides' values, at full precision."""
    agreed: str = ""
    alternatives: list[str] = field(default_factory=list)
    """Other causes that fit the same evidence."""
    where: list[str] = field(default_factory=list)
    """Lines of the user's own code."""
    distance: float | None = None
    """Where only numbers differ: their estimated distance, relative to their size."""
    side: str | None = None
    """For a warning, whose it is."""
    lines: list[SourceLine] = field(default_factory=list)
    """Each side's source, at the operation that differs."""
    since: int | None = None
    """Under --every: it shows at `update`, and may come from any update from this one on."""


@dataclass(frozen=True)
class Coverage:
    """What a pass stands on."""

    updates: int
    tensors: int
    examples: int
    """Evaluated, counting each time."""
    files: int
    metrics: int
    not_covered: list[str]


@dataclass(frozen=True)
class Replayed:
    neutralised: list[Neutralised]
    unchecked: list[str]
    replay: bool = True


@dataclass(frozen=True)
class Allowed:
    """A difference that was found, and that the user intends."""

    allowance: str
    cause: str
    update: int
    evidence: str


@dataclass
class Sharpness:
    """What --equivalent measured. A score is a tensor's gap over what rounding explains."""

    score_limit: float
    highest_score: float | None
    smallest_fault: float | None
    """The share of a gradient that a fault must have to be caught for sure, in the median update..."""
    smallest_fault_at_worst: float | None
    """...and in the least sensitive."""
    scores_by_update: list[tuple[int, float]]
    scores_by_layer: list[tuple[str, float]]
    equivalent: bool = True
    comparator: str = "noise-floor"
    """Or `widened`, for runs in float64 that went freely."""
    comparator_reason: str | None = None
    """Why it is not that."""
    widened: bool = False
    """Whether the runs that were judged were in float64."""
    real_errors: list[float] | None = None
    """For each side: how far its real first outputs are from its widened ones, as a share of their size..."""
    real_error_limits: list[float] | None = None
    """...and how far would have been a fault."""


@dataclass(frozen=True)
class WidenedBaseline:
    """What a portable baseline's widened run has judged. The faults are as in `Sharpness`."""

    smallest_fault: float | None
    smallest_fault_at_worst: float | None
    comparator: str = "widened"


@dataclass(frozen=True)
class WorkloadFacts:
    workload: str
    preset: str
    model: str
    data: str
    train_examples: int
    fallback: str | None
    accelerator: str


@dataclass(frozen=True)
class Upgraded:
    old: dict[str, str]
    new: dict[str, str]


@dataclass(frozen=True)
class Tested:
    version: str
    verdict: Verdict


@dataclass(frozen=True)
class Skipped:
    version: str
    reason: str


@dataclass(frozen=True)
class Bisection:
    package: str | None
    """None for commits."""
    last_good: str | None
    first_bad: str | None
    first_bad_title: str | None
    range: list[str] | None
    runs: int
    tested: list[Tested]
    skipped: list[Skipped]


@dataclass(frozen=True)
class Cell:
    """One of several comparisons."""

    name: str
    verdict: Verdict
    updates: int
    findings: list[Finding]
    reason: str | None
    metrics: dict[str, dict[str, float]]
    differences: dict[str, dict[str, list[Any]]]


@dataclass
class About:
    """What only some commands have to say. In the JSON it is all at the top level, and absent where it is None."""

    replayed: Replayed | None = None
    sharpness: Sharpness | None = None
    comparator: str | None = None
    gaps_by_operator: list[tuple[int, float]] | None = None
    """For one token, along the model: an operator's number, and the relative gap of its result."""
    allowed: list[Allowed] | None = None
    resumed_after: int | None = None
    updates_read: int | None = None
    largest_gap: float | None = None
    portable_updates: int | None = None
    widened_baseline: WidenedBaseline | None = None
    workload: WorkloadFacts | None = None
    upgraded: Upgraded | None = None
    bisection: Bisection | None = None
    grid: list[Cell] | None = None
    tape: str | None = None
    baseline: str | None = None
    updated: bool | None = None
    out: str | None = None
    report: str | None = None

    def to_json(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, value in asdict(self).items():
            if value is not None:
                values |= value if isinstance(value, dict) else {name: value}
        return values


@dataclass
class Result:
    """The outcome of comparing two runs."""

    verdict: Verdict
    updates: int
    ranks: int
    findings: list[Finding] = field(default_factory=list)
    reason: str | None = None
    """Why the verdict is inconclusive."""
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    warnings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    sides: dict[str, dict[str, Any]] = field(default_factory=dict)
    differences: dict[str, dict[str, list[Any]]] = field(default_factory=dict)
    """`versions` and `setup`: what differs between the sides, as context."""
    tensors: list[dict[str, Any]] = field(default_factory=list)
    """The weights that differ most after the last update in common."""
    extra: dict[str, Any] = field(default_factory=dict)
    """For callers: the API fills it with `about` as JSON, and whatever they add goes into `to_json()`."""
    curves: list[Point] = field(default_factory=list, repr=False)
    about: About = field(default_factory=About, repr=False)
    coverage: Coverage | None = None
    """Given for a pass."""
    crashed: list[str] = field(default_factory=list)
    """The labels of the sides that crashed or stalled."""
    updates_agreed: int | None = None
    """Before that, where it is known."""
    restated: list[str] = field(default_factory=list, repr=False)
    """The notes that say what `coverage` says."""
    by_seed: bool = field(default=False, repr=False)
    by_layout: bool = field(default=False, repr=False)
    """Whether other seeds, and whether another layout, could be all that a finding shows."""
    behind: "Result | None" = None
    """Where the first difference may be harmless: the answer to whether the runs are equivalent."""

    @property
    def passed(self) -> bool:
        return self.verdict in PASSES

    @property
    def labels(self) -> list[str]:
        return [side["label"] for side in self.sides.values()]

    def to_json(self) -> dict[str, Any]:
        values = {name: value for name, value in asdict(self).items() if name not in _NOT_IN_JSON}
        values["behind"] = self.behind and self.behind.to_json()
        return {"schema": 1, **values, **self.about.to_json(), **self.extra}
