"""The closeness of `--equivalent`: each update's gaps, against a floor that reruns on nearby weights have measured."""

from dataclasses import dataclass, field
from typing import Literal

LIMIT = 5.0
"""A score above this is a fault."""
BORDERLINE = 50.0

Stage = Literal["before", "raw", "applied", "step", "buffers"]


@dataclass
class Score:
    """One tensor."""

    gap: float
    """The norm of the mean gap."""
    spread: float
    floor: float
    """What is allowed besides the spread."""
    norms: tuple[float, float]
    small: bool = False
    """Whether it has too few numbers for a sure spread."""

    @property
    def value(self) -> float:
        if self.gap == 0:
            return 0.0
        allowed = self.spread + self.floor
        return self.gap / allowed if 0 < allowed < float("inf") and self.gap == self.gap else float("inf")

    @property
    def distance(self) -> float:
        return self.gap / (max(self.norms) or 1)


@dataclass
class Scores:
    """One stage of one update, by the first run's tensor numbers."""

    tensors: dict[int, Score]
    factor: float | None = None
    """Given if the second run's values are all but this multiple of the first one's."""

    @property
    def highest(self) -> float:
        return max((score.value for score in self.tensors.values()), default=0.0)

    @property
    def faulty(self) -> list[int]:
        """Highest first."""
        return sorted((n for n, s in self.tensors.items() if s.value > LIMIT), key=lambda n: -self.tensors[n].value)

    def norm(self, side: int) -> float:
        return float(sum(score.norms[side] ** 2 for score in self.tensors.values()) ** 0.5)

    @property
    def sharpness(self) -> float:
        """A gap of this share of the whole puts some tensor over the limit, however it is spread."""
        allowed = sum((score.spread + score.floor) ** 2 for score in self.tensors.values()) ** 0.5
        return float(LIMIT * allowed / max(self.norm(0), self.norm(1))) if allowed else 0.0


@dataclass
class Habits:
    """What one side does in one update."""

    unsynchronised: list[int] = field(default_factory=list)
    """By its own tensor numbers."""
    raw_is_final: bool = True
    """Whether nothing but clipping comes between its raw gradients and the step."""
    clips_by_shard: bool = False
    counts: list[int] = field(default_factory=list)
    """For each micro-batch on each rank: how many outputs reach the loss."""
    choices: list[int] = field(default_factory=list)
    dropout: dict[str, int] = field(default_factory=dict)
    calls: int = 0
    batch_norm: bool = False
    uncompiled: str | None = None


@dataclass
class Judged:
    habits: tuple[Habits, Habits]
    stages: dict[Stage, Scores] = field(default_factory=dict)
    outputs: Score | None = None
    """Of the way of reading the models' outputs that agrees best."""
    after_layers: bool = False
    """Whether another way does not agree."""
    output_gradient: Score | None = None
    """Apart from its scale."""
    mean_of_means: tuple[bool, bool] | None = None
    """The sides whose micro-batches, if weighted by their counts, make the gap go."""


@dataclass
class Floor:
    updates: dict[int, Judged] = field(default_factory=dict)
    coarse: bool = False
    """Whether a side rounds to half precision or TF32."""
    unsure: dict[int, str] = field(default_factory=dict)
    """By update: why a gap in its gradients would prove nothing."""
    compared: list[int] = field(default_factory=list)
    """The updates whose gradients have been judged."""

    @property
    def begins_briefly(self) -> bool:
        """Whether the first gap in the gradients does not last for three updates.

        Rounding pushes some ReLU's input across zero in most updates, and now and then it does so to the same one
        on moved weights too. Such a gap repeats, until a further move ends it.
        """
        stages = (self.updates[number].stages for number in self.compared)
        faulty = [any(each[name].faulty for name in each if name in ("raw", "applied")) for each in stages]
        return any(faulty) and faulty[faulty.index(True) :][:3] != [True] * 3
