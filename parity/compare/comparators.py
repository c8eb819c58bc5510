"""Which numbers count as the same. A new comparator is a subclass of `Comparator`, in a file of its own."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

from parity.compare.outcome import Verdict
from parity.compare.runs import ParamId
from parity.compare.sketches import Tolerance

LIMIT = 5.0
"""A score above this is a fault."""

Moment = Literal["before", "raw", "applied", "step", "buffers"]
"""The weights before a step, the gradients after backward and at the step, the step itself, and the buffers."""


@dataclass(frozen=True)
class Rounding:
    """What a score allows besides any spread, as shares of a norm. The defaults are float32's."""

    values: float = 2.0**-21
    """Of a gradient or a buffer."""
    of_the_largest: float = 1e-7
    """A gradient that cancels to nothing is all rounding error."""
    least_of_a_buffer: float = 0.0
    """Not a share: a running mean may cancel to nothing too."""
    weights: float = 2.0**-21
    of_the_largest_weight: float = 0.0
    steps: float = 2.0**-15
    """Kernels work out Adam's corrections, and 1 - lr * decay, in single or double precision. That error repeats."""
    of_the_largest_step: float = 0.0
    step_of_weight: float = 2.0**-24
    outputs: float = 2.0**-20
    losses: float = 2e-5
    low: bool = False
    """Whether a side rounds to half precision or TF32."""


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
        size = max(self.norm(0), self.norm(1))
        return float(LIMIT * allowed / size) if allowed and size else 0.0

    @property
    def distance(self) -> float:
        """The whole gap, as a share of the whole."""
        return math.hypot(*(each.gap for each in self.tensors.values())) / (max(self.norm(0), self.norm(1)) or 1)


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
    last_stage: list[int] = field(default_factory=list)
    """In a pipeline: the places of the ranks whose backward starts from a loss."""


@dataclass
class ScoredUpdate:
    """One update, taken whole over all ranks and micro-batches."""

    sides: tuple[Observed, Observed]
    moments: dict[Moment, Scores] = field(default_factory=dict)
    rounding: Rounding = Rounding()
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


@dataclass(frozen=True)
class Unmatched:
    """One output of an evaluation: how many of each side's sampled vectors the other side did not make."""

    counts: tuple[int, int]
    beyond_padding: tuple[int, int]
    of: tuple[int, int]


@dataclass(frozen=True)
class ScoredEvaluation:
    outputs: list[Unmatched]
    drew: bool
    """Whether both sides drew random numbers for it."""
    dropout: list[bool | str]
    """For each side: whether it would have used dropout, or the line that would have."""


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


class Scoring(Comparator):
    """For a mode that takes each update whole."""

    verdict = "equivalent"
    name: ClassVar[str]
    """As the JSON gives it."""

    def __init__(self, updates: dict[int, ScoredUpdate] | None = None) -> None:
        # For saved files and metrics, whose sketches are of float32.
        super().__init__(Tolerance(rtol=1e-5, atol=1e-10))
        self.updates = updates or {}
        self.evaluations: dict[int, ScoredEvaluation] = {}
        """By the update that they follow. Only widened runs have any."""
        self.parted: int | None = None
        """The first update after which the runs' weights are not known to agree. No later one is scored."""

    def at(self, update: int, stage: str) -> Tolerance:
        """As far as the runs have drifted. One output may be much further off than the whole gradient."""
        applied = self.updates[update].moments.get("applied") if update in self.updates else None
        drift = max(applied.sensitivity, 1000 * applied.distance) if applied else 0
        return replace(self.tolerance, rtol=max(self.tolerance.rtol or 0, drift))

    def scores(self, update: int) -> ScoredUpdate | None:
        return self.updates.get(update)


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
