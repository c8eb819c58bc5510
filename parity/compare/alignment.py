"""How a second run is to follow a first under replay, and what that takes out or leaves unchecked."""

from dataclasses import dataclass, field

from parity.compare.evidence import Found
from parity.trace.schema import Spans, Value

Share = tuple[int, str, int, int, int]
"""Taped examples: the rank, the name of its batch, where they start and stop in that, and how many it has."""


@dataclass
class Script:
    """What one rank is told: which taped tensors and batches stand for which of its own."""

    tensors: dict[int, int] = field(default_factory=dict)
    batches: dict[str, str] = field(default_factory=dict)
    keeps: list[int] = field(default_factory=list)
    """Tensors that keep their own starting values: what they hold when they first show is a result."""
    window_lengths: list[int] = field(default_factory=list)
    other_mode: list[int] = field(default_factory=list)
    raw_gradients: bool = True
    """Whether the first run's ranks agree on their gradients as soon as backward ends."""
    sources: list[int] = field(default_factory=list)
    """The taped ranks that it takes tensors from. The first gives it buffers and random states."""
    random_state: bool = True
    loose: dict[str, list[Share]] = field(default_factory=dict)
    """By update and micro-batch: what is swapped where it enters the model."""
    deals: dict[str, list[Share]] = field(default_factory=dict)
    """For --equivalent, in place of `batches`."""
    given: dict[int, list[tuple[Spans, dict[str, Value]]]] = field(default_factory=dict)
    """By update: tensors, and the first run's rate or settings for them, where the user has allowed others."""
    by_index: bool = True
    copies: bool = False
    """Whether it follows a tape of its own, and takes every field as it was."""


@dataclass(frozen=True)
class Neutralised:
    cause: str
    update: int
    evidence: str


@dataclass
class Alignment:
    scripts: dict[int, Script] = field(default_factory=dict)
    findings: list[Found] = field(default_factory=list)
    """Faults that show when each run is left to itself, and that replay would hide."""
    neutralised: dict[str, Neutralised] = field(default_factory=dict)
    unchecked: list[str] = field(default_factory=list)
    redrawn: list[str] = field(default_factory=list)
    """The tensors that start from another draw."""
    obstacle: str | None = None
    """Why the second run cannot follow the first."""
    wants_swapping: bool = False
    """Whether batches that come from no DataLoader have been seen to differ."""
    by_content: bool = False
    """Whether the data sets hold their examples under other indices."""
    same_examples: set[int] = field(default_factory=set)
    """The updates after which both runs evaluate the same examples."""
    in_step_until: int | None = None
    """The last update at which both runs are in the same epoch, if their epochs have other lengths."""

    def neutralise(self, cause: str, update: int, evidence: str) -> None:
        self.neutralised.setdefault(cause, Neutralised(cause, update, evidence))

    def leave(self, text: str) -> None:
        if text not in self.unchecked:
            self.unchecked.append(text)

    def obstruct(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason
