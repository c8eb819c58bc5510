"""What a comparison returns."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Verdict = Literal["identical", "close", "diverged", "inconclusive"]
EXIT_STATUS: dict[Verdict, int] = {"identical": 0, "close": 0, "diverged": 1, "inconclusive": 3}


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
    """What a command adds to the JSON, such as `out` and `neutralised`."""
    curves: list[dict[str, Any]] = field(default_factory=list, repr=False)

    @property
    def passed(self) -> bool:
        return self.verdict in ("identical", "close")

    @property
    def labels(self) -> list[str]:
        return [side["label"] for side in self.sides.values()]

    def to_json(self) -> dict[str, Any]:
        values = asdict(self)
        del values["curves"]
        extra = values.pop("extra")
        return {"schema": 1, **values, **extra}
