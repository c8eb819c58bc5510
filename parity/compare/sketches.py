"""How far apart two tensors are, estimated from their sketches, and whether that is within a tolerance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from parity.errors import UsageError

Sketch = Sequence[float]
LAST_BITS = 1e-4
"""Below this relative distance, another order of summing could explain a difference."""


def gap(a: Sketch, b: Sketch) -> float:
    """An estimate of the Euclidean distance. It is never below the difference of the norms, which is a true bound."""
    differences = [x - y for x, y in zip(a, b, strict=True)]
    if not all(map(math.isfinite, differences)):
        return math.inf
    projected = differences[1:] or [0.0]
    return max(abs(differences[0]), math.hypot(*projected) / math.sqrt(len(projected)))


def relative(a: Sketch, b: Sketch) -> float:
    distance = gap(a, b)
    return distance / (max(abs(a[0]), abs(b[0])) or 1) if math.isfinite(distance) else math.inf


def apart(distance: float, last_bits: float = 2e-7) -> str:
    if not math.isfinite(distance):
        return "by a NaN or an infinity"
    return f"by about {distance:.2g} of their size" if distance > last_bits else "only in their last bits"


@dataclass
class Gap:
    """A tensor that differs. The name is empty where only all tensors together are known."""

    name: str
    distance: float
    norms: list[float | None]


@dataclass(frozen=True)
class Tolerance:
    """Allow `close`: numbers may differ, in root mean square, by atol + rtol times their size."""

    rtol: float | None = None
    """Relative tolerance, for runs on different hardware. Data, modes and settings must still agree exactly."""
    atol: float | None = None
    """Absolute tolerance."""

    def __post_init__(self) -> None:
        for name, value in (("--rtol", self.rtol), ("--atol", self.atol)):
            if value is not None and not 0 <= value < math.inf:
                raise UsageError(f"{name} must be a number from 0 up, not {value}.")

    def __bool__(self) -> bool:
        return bool(self.rtol or self.atol)

    def allows(self, a: Sketch, b: Sketch, count: int = 1, floor: float = 0.0) -> bool:
        """`floor` is the least size, for each element, that rtol is taken of."""
        return bool(self) and self.needed(a, b, count, floor) <= (self.rtol or 0)

    def needed(self, a: Sketch, b: Sketch, count: int = 1, floor: float = 0.0) -> float:
        """The least rtol that would allow it, beside this atol."""
        size, beyond = max(abs(a[0]), floor * math.sqrt(count)), gap(a, b) - (self.atol or 0) * math.sqrt(count)
        return 0.0 if beyond <= 0 else beyond / size if 0 < size < math.inf else math.inf
