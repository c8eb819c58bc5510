"""What a check finds. It is data: `causes` puts it into words, and nothing reads those back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import Enum, auto
from functools import wraps
from typing import Any, TypeVar

Subject = TypeVar("Subject")
Row = Sequence[Any]
"""A name, and each side's value."""


@dataclass(frozen=True)
class Who:
    label: str
    framework: str = "torch"

    def __str__(self) -> str:
        return self.label


Sides = tuple[Who, Who]


@dataclass(frozen=True)
class SourceLine:
    side: str
    where: str
    source: str


class Focus(Enum):
    """Which operations a rerun should look at."""

    FORWARD = auto()
    LOSS = auto()
    BACKWARD = auto()
    DRAWS = auto()
    WEIGHTS = auto()
    STEP = auto()
    STATE = auto()
    SAVED = auto()
    GRADIENTS = auto()
    BUFFERS = auto()
    EVALUATION = auto()


@dataclass(frozen=True, eq=False)
class Evidence:
    """A difference, a warning, or something that explains one. Make it with `found`."""

    cause: str
    pattern: str
    """Names one of the cause's sentences."""
    facts: Mapping[str, Any]
    """Whatever else that sentence and the fixes' conditions need."""
    side: Who | None = None
    """Whose script is to change."""
    subject: str | None = None
    """The tensor, layer or setting."""
    rows: Sequence[Row] = ()
    distance: float | None = None
    """Where only numbers differ: their estimated distance, relative to their size."""
    alternatives: Sequence[str] = ()
    """Other causes that fit."""
    where: Sequence[str] = ()
    """Lines of the user's own code."""
    lines: Sequence[SourceLine] = ()
    focus: Focus | None = None
    """Given if a single operation may lie behind it."""
    given: bool = False
    """Whether, if it is allowed, the second run is given the first one's, so that nothing follows from it."""
    after_training: bool = False
    """Whether it shows only once the script has run to its end."""
    latent: bool = False
    """Whether it counts only if something else is found to differ."""
    gives_way_to: Sequence[str] = ()
    """Patterns that explain this one, if they show at the next update."""
    displaces: Callable[["Evidence"], bool] | None = None
    """Picks the earlier findings that are only its consequences."""
    explanations: Mapping[str, "Evidence"] = field(default_factory=dict)
    """By their kind, such as `layer`."""
    unexplained: str | None = None
    """The error of an explainer that failed on it."""

    # The engine fills in the rest. A check gives an update or a rank only if the engine is at another.

    update: int = 0
    rank: int = 0
    ranks: Sequence[int] = ()
    sides: Sides = (Who("A"), Who("B"))
    agreed: str = ""
    """What was compared before it, and is the same."""
    since: int | None = None
    """Under --every: it may only follow from a difference in an unread update, from this one on."""
    own: frozenset[str] = frozenset()
    """What the side at fault does itself, and not through its framework."""
    resumed: bool = False
    """Whether it comes from something that a resumed run did not restore."""
    format_1: bool = False
    """Whether a trace is of format 1, which holds less to go by."""

    def but(self, **values: Any) -> "Evidence":
        """A copy with other fields, or more facts."""
        facts = {name: values.pop(name) for name in values.keys() - _FIELDS}
        return replace(self, facts={**self.facts, **facts}, **values)

    def explained(self, by: "Evidence | None") -> "Evidence":
        return self.but(explanations={**self.explanations, by.cause: by}) if by else self

    @property
    def shown_subject(self) -> str | None:
        layer = self.explanations.get("layer")
        return (layer and layer.subject) or self.subject

    @property
    def shown_rows(self) -> list[Row]:
        more = self.explanations
        first = [more[kind] for kind in ("layer", "setup") if kind in more]
        last = [more[kind] for kind in ("writer", "operation", "events", "settings") if kind in more]
        return list({str(row): row for each in (*first, self, *last) for row in each.rows}.values())

    @property
    def shown_lines(self) -> list[SourceLine]:
        """The operation at which the runs part comes before whoever last wrote what differs."""
        more = [self.explanations[kind] for kind in ("operation", "not-finite", "writer") if kind in self.explanations]
        return list(dict.fromkeys(line for each in more for line in each.lines))

    @property
    def shown_where(self) -> list[str]:
        return list(dict.fromkeys(line for each in (self, *self.explanations.values()) for line in each.where))


_FIELDS = {each.name for each in fields(Evidence)}


def found(cause: str, pattern: str, **values: Any) -> Evidence:
    """Each keyword is a field of `Evidence`, or else a fact."""
    return Evidence(cause, pattern, {}).but(**values)


Detector = Callable[[Subject], Evidence | None]
"""Says whether a stage differs."""
Explainer = Callable[[Subject, Evidence], Evidence | None]
"""Given what a detector found, says more exactly what it is, or returns None."""


def explained_by(*explainers: Explainer[Subject]) -> Callable[[Detector[Subject]], Detector[Subject]]:
    """The first explainer that has something to say speaks for the detector. None of them can make it say nothing."""

    def decorate(detector: Detector[Subject]) -> Detector[Subject]:
        @wraps(detector)
        def check(subject: Subject) -> Evidence | None:
            if (seen := detector(subject)) is None:
                return None
            try:
                return next(filter(None, (explainer(subject, seen) for explainer in explainers)), seen)
            except Exception as error:
                return seen.but(unexplained=repr(error))

        return check

    return decorate
