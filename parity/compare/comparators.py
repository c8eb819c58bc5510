"""Which numbers count as the same. A new comparator is a subclass of `Comparator`, in a file of its own."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from parity.compare.outcome import Verdict
from parity.compare.runs import ParamId
from parity.compare.sketches import Tolerance

LIMIT = 5.0
"""A score above this is a fault."""

Moment = Literal["before", "raw", "applied", "step", "buffers"]
"""The weights before a step, the gradients after backward and at the step, the step itself, and the buffers."""


@dataclass
class Score:
    """One tensor's gap, and what rounding explains of it."""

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
        return self.gap / allowed if 0 < allowed < math.inf and not math.isnan(self.gap) else math.inf

    @property
    def distance(self) -> float:
        return self.gap / (max(self.norms) or 1)


@dataclass
class Scores:
    """Whole tensors at one moment, by the first run's ids."""

    tensors: dict[ParamId, Score]
    factor: float | None = None
    """Given if the second run's values are all but this multiple of the first one's."""

    @property
    def highest(self) -> float:
        return max((score.value for score in self.tensors.values()), default=0.0)

    @property
    def faulty(self) -> list[ParamId]:
        """Highest first."""
        return sorted((n for n, s in self.tensors.items() if s.value > LIMIT), key=lambda n: -self.tensors[n].value)

    def norm(self, side: int) -> float:
        return float(sum(score.norms[side] ** 2 for score in self.tensors.values()) ** 0.5)

    @property
    def sensitivity(self) -> float:
        """A gap of this share of the whole puts some tensor over the limit, however it is spread."""
        allowed = sum((score.spread + score.floor) ** 2 for score in self.tensors.values()) ** 0.5
        return float(LIMIT * allowed / max(self.norm(0), self.norm(1))) if allowed else 0.0


@dataclass
class Observed:
    """What one side does in one update."""

    unsynchronised: list[ParamId] = field(default_factory=list)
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
class ScoredUpdate:
    """One update, taken whole over all ranks and micro-batches."""

    sides: tuple[Observed, Observed]
    moments: dict[Moment, Scores] = field(default_factory=dict)
    low_precision: bool = False
    """Whether a side rounds to half precision or TF32."""
    unsure: str | None = None
    """Why a gap in its gradients would prove nothing."""
    outputs: Score | None = None
    """Of the way of reading the models' outputs that agrees best."""
    after_layers: bool = False
    """Whether another way does not agree."""
    output_gradient: Score | None = None
    """Apart from its scale."""
    mean_of_means: tuple[bool, bool] | None = None
    """The sides whose micro-batches, if weighted by their counts, make the gap go."""


class Comparator:
    """Bit for bit, or within the user's tolerance."""

    verdict: ClassVar[Verdict] = "close"
    """For a pass that is not bit for bit."""

    def __init__(self, tolerance: Tolerance | None = None) -> None:
        self.tolerance = tolerance or Tolerance()

    def at(self, update: int, stage: str) -> Tolerance:
        """For the sketches in the traces."""
        return self.tolerance

    def across_schemes(self) -> "Comparator":
        """For traces that digest tensors by two schemes, which round the sketch of one tensor differently."""
        return Comparator(self.tolerance or Tolerance(rtol=1e-5)) if type(self) is Comparator else self

    def for_inputs(self, update: int) -> Tolerance | None:
        """Given if real-valued inputs may have other bits, as long as the outputs are within it."""
        return None

    def scores(self, update: int) -> ScoredUpdate | None:
        """For a mode that takes each update whole."""
        return None


class Envelope(Comparator):
    """A portable baseline's relative tolerance for each stage at each update, which perturbed runs have measured."""

    def __init__(self, stages: Mapping[str, Sequence[float]]) -> None:
        super().__init__()
        self.stages = stages

    @property
    def updates(self) -> int:
        return min(map(len, self.stages.values()), default=0)

    def at(self, update: int, stage: str) -> Tolerance:
        """A stage that has none of its own gets the widest, which is why a stage must never be renamed."""
        rows = [self.stages[stage]] if stage in self.stages else self.stages.values()
        return Tolerance(max(row[min(max(update, 1), len(row)) - 1] for row in rows))

    def for_inputs(self, update: int) -> Tolerance:
        """Other hardware may round an augmentation otherwise."""
        return self.at(update, "")
