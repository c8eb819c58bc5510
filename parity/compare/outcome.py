"""All that has been learned of two runs. It is only ever added to, and the verdict and every report follow from it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any, Literal, TypeVar, get_args

from parity.compare.allowances import Allowance
from parity.compare.curves import Point
from parity.compare.evidence import Evidence, Sides
from parity.compare.runs import Run
from parity.compare.sketches import Gap

Verdict = Literal["identical", "close", "equivalent", "diverged", "inconclusive"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
PASSES = VERDICTS[:3]


class Doubt(IntEnum):
    """Why Parity cannot tell. Only the gravest kind that there is gets told."""

    NO_PASS = auto()
    """Agreement would prove nothing, but a difference does."""
    NOTHING_TO_JUDGE = auto()
    INCOMPLETE = auto()
    """A trace cannot vouch for its run."""
    UNSOUND = auto()
    """The comparison's premise fails, as when a run does not repeat itself."""


class Reach(IntEnum):
    """What kind of thing was not covered, in the order of the reports."""

    TAPE = auto()
    REPLAY = auto()
    """What was replaced or switched off."""
    UPDATES = auto()
    VALUES = auto()
    RUN = auto()


@dataclass(frozen=True)
class Explained:
    """A finding, and the same with more known of it."""

    before: Evidence
    after: Evidence


@dataclass(frozen=True)
class Excused:
    """A difference that the user intends."""

    allowance: Allowance
    evidence: Evidence


@dataclass(frozen=True)
class Doubted:
    reason: str
    kind: Doubt = Doubt.UNSOUND
    instead: Sequence[Evidence] | None = None
    """Given if it leaves the findings unproven: what is still known, to be shown in their place."""


@dataclass(frozen=True)
class Obstructed:
    """Why the runs cannot be lined up any further. Each pairing says what that means for the verdict."""

    reason: str
    by_inline_batches: bool = False
    """Whether swapping the batches that come from no DataLoader might get past it."""


@dataclass(frozen=True)
class NotCovered:
    what: str
    reach: Reach = Reach.VALUES
    one_sided: bool = False
    """Whether that is because only one run has it."""


@dataclass(frozen=True)
class Neutralised:
    """A seed-dependent difference that replay has taken out."""

    cause: str
    update: int
    evidence: str


@dataclass(frozen=True)
class Warned:
    evidence: Evidence


@dataclass(frozen=True)
class Note:
    text: str
    verdicts: Sequence[Verdict] = VERDICTS
    """Those that it goes with."""
    restates: bool = False
    """Whether a pass says the same under "not covered"."""


class ToleranceHint(Note):
    """A tolerance that would pass. It is not told where a fault is found behind the last bits, which it would hide."""


Event = Evidence | Explained | Excused | Doubted | Obstructed | NotCovered | Neutralised | Warned | Note
E = TypeVar("E", bound=Event)


@dataclass
class Covered:
    """What a pass stands on."""

    updates: int = 0
    tensors: int = 0
    examples: int = 0
    files: set[str] = field(default_factory=set)
    metrics: set[str] = field(default_factory=set)
    scored: list[int] = field(default_factory=list)
    """The updates whose gradients a comparator has scored, sharply enough to judge them."""


@dataclass
class Outcome:
    runs: tuple[Run, Run]
    every_cause: bool = False
    """Whether each independent cause counts, or all that follows the first difference is its consequence."""
    allowances: Sequence[Allowance] = ()

    # What the reading measures.

    updates: int = 0
    resumed_after: int | None = None
    agreement: Verdict = "identical"
    """The verdict if nothing is found or doubted."""
    tolerated: dict[tuple[int, str], float] = field(default_factory=dict)
    """By update and stage: the widest relative gap that a tolerance has allowed."""
    covered: Covered = field(default_factory=Covered)
    final_digests: Sequence[str | None] = (None, None)
    """Of each side's weights, as a real run had them."""
    curves: list[Point] = field(default_factory=list)
    furthest: list[Gap] = field(default_factory=list)
    """The weights that differ most after the last update in common."""

    _events: dict[Hashable, Event] = field(default_factory=dict)
    _findings: list[Evidence] = field(default_factory=list)
    _latent: list[Evidence] = field(default_factory=list)

    def add(self, event: Event, topic: Hashable = None) -> None:
        """Of the events of one kind and `topic`, only the first is kept."""
        if isinstance(event, Evidence):
            findings = self._findings if event.latent else self._with(event)
            if findings is self._findings and not event.latent:
                return  # Its cause is known. A long run would give it again at every update.
            self._latent = self._latent or ([event] if event.latent else [])
            self._findings, topic = findings, event.cause if event.latent else event
        elif isinstance(event, Explained):
            self._findings = [event.after if each is event.before else each for each in self._findings]
            self._latent = [event.after if each is event.before else each for each in self._latent]
        self._events.setdefault((type(event).__name__, topic or id(event)), event)

    def _with(self, new: Evidence) -> list[Evidence]:
        findings = self._findings
        if new.displaces:
            findings = [known for known in findings if not new.displaces(known)]
        if not self.every_cause:
            return [new] if not findings or new.pattern in findings[0].gives_way_to else findings
        if any(known.cause == new.cause and known.update <= new.update for known in findings):
            return findings
        return sorted([*(known for known in findings if known.cause != new.cause), new], key=lambda each: each.update)

    def events(self, kind: type[E]) -> list[E]:
        return [event for event in self._events.values() if isinstance(event, kind)]

    def doubt(self, reason: str, kind: Doubt = Doubt.UNSOUND, instead: Sequence[Evidence] | None = None) -> None:
        """The one way to say "cannot tell"."""
        self.add(Doubted(reason, kind, instead), (reason, kind))

    def obstruct(self, reason: str, by_inline_batches: bool = False) -> None:
        self.add(Obstructed(reason, by_inline_batches), (by_inline_batches,))

    def leave(self, what: str, reach: Reach = Reach.VALUES, topic: str | None = None, one_sided: bool = False) -> None:
        """The one way to say "not covered", once for each topic."""
        self.add(NotCovered(what, reach, one_sided), topic or what)

    def note(
        self, text: str, verdicts: Sequence[Verdict] = VERDICTS, topic: str | None = None, restates: bool = False
    ) -> None:
        self.add(Note(text, verdicts, restates), topic or text)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Around code that only adds to what is said of a verdict, and so must not be able to hide one."""
        try:
            yield
        except Exception as error:
            self.note(unexplained(repr(error)))

    def explain(self, cause: str, explainer: Callable[[Evidence], Evidence | None]) -> None:
        """`explainer` is given the finding of that cause, and returns it with more known of it."""
        for known in [each for each in (*self._findings, *self._latent) if each.cause == cause]:
            with self.explaining():
                self.add(Explained(known, explainer(known) or known))

    @property
    def obstacle(self) -> str | None:
        return next((each.reason for each in self.events(Obstructed)), None)

    @property
    def sides(self) -> Sides:
        return self.runs[0].who, self.runs[1].who

    @property
    def found(self) -> Sequence[Evidence]:
        """The findings so far, whatever doubts there are."""
        return self._findings

    @property
    def findings(self) -> list[Evidence]:
        if voiding := [each.instead for each in self.events(Doubted) if each.instead is not None]:
            fewest = min(voiding, key=len)
            return list(fewest)
        return self._with(self._latent[0]) if self._latent and self._findings else list(self._findings)

    @property
    def reason(self) -> str | None:
        """Why the verdict is `inconclusive`."""
        doubts = [each for each in self.events(Doubted) if each.kind > Doubt.NO_PASS or not self._findings]
        gravest = max((each.kind for each in doubts), default=None)
        return "\n".join(each.reason for each in doubts if each.kind is gravest) or None

    @property
    def verdict(self) -> Verdict:
        return "inconclusive" if self.reason else "diverged" if self._findings else self.agreement

    @property
    def passed(self) -> bool:
        return self.verdict in PASSES

    @property
    def complete(self) -> bool:
        """Whether both traces vouch for their runs."""
        return all(each.kind is not Doubt.INCOMPLETE for each in self.events(Doubted))

    @property
    def format_1(self) -> bool:
        return any(run.trace.manifest.version == 1 for run in self.runs)

    def setup_differences(self) -> dict[str, list[Any]]:
        return _differences(*(run.setup for run in self.runs))

    def version_differences(self) -> dict[str, list[Any]]:
        return _differences(*(run.versions for run in self.runs))


def unexplained(error: str) -> str:
    return f"Parity failed to explain this further: {error}. The verdict stands. Please report it, with both traces."


def _differences(mine: dict[str, Any], theirs: dict[str, Any]) -> dict[str, list[Any]]:
    """Both values of each name that both have, where they differ."""
    return {name: [value, theirs[name]] for name, value in mine.items() if theirs.get(name, value) != value}
