"""How a second run is to follow a first under replay, and what that takes out or leaves unchecked."""

from dataclasses import dataclass, field

from parity.compare.evidence import Found
from parity.trace.plan import RankPlan


@dataclass(frozen=True)
class Neutralised:
    cause: str
    update: int
    evidence: str


@dataclass
class Alignment:
    scripts: dict[int, RankPlan] = field(default_factory=dict)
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
