"""What the checks of one comparison have in common."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from parity.compare.alignment import Alignment
from parity.compare.allowances import Allowance
from parity.compare.closeness import LAST_BITS, Envelope, Tolerance
from parity.compare.evidence import Evidence, Found, Who
from parity.compare.floor import Floor
from parity.compare.join import Join
from parity.compare.runs import Run

T = TypeVar("T")


@dataclass(frozen=True)
class Unseen:
    """Something that was not compared."""

    what: str
    one_sided: bool = False
    """Whether that is because only one run has it."""
    note: str | None = None


@dataclass
class Covered:
    examples: int = 0
    files: set[str] = field(default_factory=set)
    metrics: set[str] = field(default_factory=set)
    tensors: int = 0


@dataclass
class Context:
    runs: tuple[Run, Run]
    closeness: Tolerance
    alignment: Alignment | None = None
    """Given if the second run was replayed on the first."""
    floor: Floor | None = None
    """Given if numbers are judged by that, and not by `closeness`."""
    join: Join | None = None
    """Given if the second run resumes the first."""
    allowances: Sequence[Allowance] = ()
    envelope: Envelope | None = None
    """Given if `closeness` is to follow that."""
    stage: tuple[int, str] = (0, "")
    """The update and stage that are being judged."""
    needed: dict[tuple[int, str], float] = field(default_factory=dict)
    """For each of those: the widest relative gap that the tolerance has allowed."""
    allowed: dict[tuple[Allowance, type, str | None], Found] = field(default_factory=dict)
    """The first of each kind of difference that they have excused."""
    spreading: set[str] = field(default_factory=set)
    """The causes among those that other stages may follow..."""
    unjudged: dict[str, None] = field(default_factory=dict)
    """...and the stages that were passed over for that."""
    update: int = 0
    parted: tuple[int, int] | None = None
    """The first update that only one run makes, and the rank."""
    findings: list[Found] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)
    """Differences that changed nothing, by topic."""
    covered: Covered = field(default_factory=Covered)
    unseen: dict[str, Unseen] = field(default_factory=dict)
    inexact: bool = False
    """Whether the tolerance has been needed."""
    edited_apart: bool = False
    """Whether the runs have changed their weights differently after a step."""
    _memories: dict[type, Any] = field(default_factory=dict)

    def memory(self, kind: type[T]) -> T:
        """Where a stage keeps what it must know at a later update."""
        if kind not in self._memories:
            self._memories[kind] = kind()
        found: T = self._memories[kind]
        return found

    @property
    def inference(self) -> bool:
        """Whether both were recorded as scripts that only predict."""
        return all(run.trace.manifest.inference for run in self.runs)

    @property
    def both_current(self) -> bool:
        """Whether neither trace is of format 1."""
        return all(run.trace.manifest.version > 1 for run in self.runs)

    @property
    def sides(self) -> tuple[Who, Who]:
        return self.runs[0].who, self.runs[1].who

    @property
    def causes(self) -> set[str]:
        return {found.cause for found in self.findings} | self.spreading

    @property
    def joined(self) -> int:
        """The updates that only the first run makes, before the second resumes it."""
        return self.join.update if self.join else 0

    def excuses(self, evidence: Evidence) -> bool:
        """Whether the user intends this difference. If so, it is noted as allowed."""
        allowance = next((each for each in self.allowances if each.covers(evidence.cause, evidence.subject)), None)
        if allowance is None:
            return False
        key = allowance, type(evidence), evidence.subject if evidence.given else None
        self.allowed.setdefault(key, Found(evidence, self.sides, evidence.update or max(1, self.update)))
        if allowance.spreads and not evidence.given:
            self.spreading.add(evidence.cause)
        return True

    @property
    def epochs_parted(self) -> bool:
        """Whether epochs of other lengths have been reported. They shift evaluations and the run's end."""
        shifted = self.alignment is not None and self.alignment.in_step_until is not None
        return shifted and bool(self.causes & {"data-order", "accumulation"})

    def note(self, topic: str, text: str) -> None:
        self.notes.setdefault(topic, text)

    def leave(self, what: str, topic: str | None = None, one_sided: bool = False, note: str | None = None) -> None:
        """Name something that a pass does not cover, once for each topic."""
        self.unseen.setdefault(topic or what, Unseen(what, one_sided, note))
        if note:
            self.note(topic or what, note)

    def close(self, a: Sequence[float], b: Sequence[float], count: int = 1, floor: float = 0.0) -> bool:
        allowed = self.closeness.allows(a, b, count, floor)
        if allowed:
            self.tolerate(self.closeness.needed(a, b, count, floor))
        return allowed

    def tolerate(self, distance: float) -> None:
        self.inexact, self.needed[self.stage] = True, max(distance, self.needed.get(self.stage, 0.0))

    def enter(self, update: int, stage: str) -> None:
        self.stage = update, stage
        if self.envelope:
            self.closeness = self.envelope.at(update, stage)

    def by_the_setup(self, distance: float) -> float | None:
        """The distance, if other hardware or threads could explain it."""
        return distance if self.both_current and distance < LAST_BITS and self.setup_differences() else None

    def setup_differences(self) -> dict[str, list[Any]]:
        return differences(*(run.setup for run in self.runs))


def differences(mine: dict[str, Any], theirs: dict[str, Any]) -> dict[str, list[Any]]:
    """Both values of each name that both have, where they differ."""
    return {name: [value, theirs[name]] for name, value in mine.items() if theirs.get(name, value) != value}
