"""What checks return. Evidence is data: it can put itself into a sentence, and nothing reads that back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, ClassVar

from msgspec import Struct

Row = Sequence[Any]
"""A name, and each side's value."""


@dataclass(frozen=True)
class Who:
    label: str
    framework: str = "torch"

    def __str__(self) -> str:
        return self.label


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
    GRADIENTS = auto()
    BUFFERS = auto()
    EVALUATION = auto()


class Evidence(Struct, kw_only=True):
    """Each subclass is one pattern of difference, with the facts that tell it."""

    cause: ClassVar[str]
    gives_way_to: ClassVar[tuple[type, ...]] = ()
    """Patterns that explain this one, if they show at the next update."""

    vouches: ClassVar[bool] = True
    """Whether the stages before it are known to agree."""

    latent: ClassVar[bool] = False
    """Whether it counts only if something else is found to differ."""

    side: Who | None = None
    """Whose script is to change."""
    subject: str | None = None
    """The tensor, layer or setting."""
    rows: list[Row] = []
    distance: float | None = None
    """Where only numbers differ: their estimated distance, relative to their size."""
    alternatives: list[str] = []
    """Other causes that fit."""
    where: list[str] = []
    """Lines of the user's own code."""
    lines: list[SourceLine] = []
    focus: Focus | None = None
    """Given if a single operation may lie behind it."""
    given: bool = False
    """Whether, if it is allowed, the second run is given the first one's, so that nothing follows from it."""
    update: int | None = None
    """Given only if it is not the update that the engine is at."""
    rank: int = 0
    after_training: bool = False
    """Whether it shows only once the script has run to its end."""

    def sentence(self, a: Who, b: Who) -> str:
        raise NotImplementedError


@dataclass
class Found:
    """Evidence in its place, with what has been learned of it since."""

    evidence: Evidence
    sides: tuple[Who, Who]
    update: int
    rank: int = 0
    ranks: list[int] = field(default_factory=list)
    setup: dict[str, list[Any]] = field(default_factory=dict)
    """Differences in threads, hardware and the like, where only numbers differ."""
    setup_explains: bool = False
    layer: Evidence | None = None
    operation: Evidence | None = None
    circumstances: Evidence | None = None
    """The order of events, or the settings, where those differ too."""
    own: frozenset[str] = frozenset()
    """What the side at fault does itself, and not through its framework."""
    detailed: bool = False
    """Whether both traces are new enough to hold those."""
    resumed: bool = False
    repeating: int = 0
    """How many of the runs were run again, and repeated themselves."""

    @property
    def cause(self) -> str:
        return "topology" if self.setup_explains else self.evidence.cause

    @property
    def subject(self) -> str | None:
        return (self.layer and self.layer.subject) or self.evidence.subject

    @property
    def rows(self) -> list[Row]:
        setup = [[name, *values] for name, values in self.setup.items()]
        more = [row for each in (self.operation, self.circumstances) if each for row in each.rows]
        return [*(self.layer.rows if self.layer else ()), *setup, *self.evidence.rows, *more]

    @property
    def where(self) -> list[str]:
        return list(dict.fromkeys([*self.evidence.where, *(self.circumstances.where if self.circumstances else ())]))

    def text(self) -> str:
        parts = [self.evidence.sentence(*self.sides)]
        if self.setup:
            parts.append(f"The runs also differ in {' and '.join(self.setup)}, which alone can change last bits.")
        details = (each.sentence(*self.sides) for each in (self.layer, self.operation, self.circumstances) if each)
        parts += filter(None, details)
        if self.repeating:
            parts.append(f"{'Each' if self.repeating == 2 else 'The'} run repeats itself, so this is not noise.")
        return " ".join(parts)


def in_micro_batch(number: int | None) -> str:
    return f" in micro-batch {number}" if number else ""
