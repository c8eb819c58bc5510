"""Where a resumed run takes up a whole one."""

from dataclasses import dataclass, field

from parity.trace.format import Summary
from parity.trace.schema import Saved


@dataclass
class Join:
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
