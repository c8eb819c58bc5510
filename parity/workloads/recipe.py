"""A recipe with every choice made, and what is known of its data."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any


@dataclass(frozen=True)
class Recipe:
    workload: str
    """Its name, which does not depend on where its file lies."""
    preset: str
    devices: int
    ranks: int
    accelerator: str
    threads: int
    seed: int = 0
    epochs: int = 1
    batch_size: int = 32
    optimizer: str = "adamw"
    learning_rate: float | None = 1e-3
    """None only for Adafactor, which then sets its own."""
    max_steps: int | None = None
    warmup_steps: int = 0
    decay: bool = False
    """Whether the learning rate depends on the recipe's length."""
    shuffle: bool = True
    fused: bool = False
    accumulate: int = 1
    clip: float | None = None
    precision: str = "fp32"
    num_workers: int = 0
    eval_limit: int | None = None
    own: dict[str, Any] = field(default_factory=dict)
    """The workload's own options, as JSON holds them."""

    def values(self) -> dict[str, Any]:
        """All options side by side, as they are stored."""
        values = asdict(self)
        own = values.pop("own")
        return values | own

    @classmethod
    def of(cls, values: dict[str, Any]) -> "Recipe":
        common = {each.name for each in fields(cls)}
        own = {name: value for name, value in values.items() if name not in common}
        return cls(**{name: value for name, value in values.items() if name in common}, own=own)


@dataclass(frozen=True)
class Prepared:
    source: str
    """Where the data came from, in words."""
    model: str
    """In words."""
    small: bool
    """Whether the model is known to be small enough for several runs to share main memory."""
    train: int
    validation: int
    digest: str
    """Equal for equal examples, whatever files they came from."""
    notices: list[str] = field(default_factory=list)
    places: dict[str, str] = field(default_factory=dict)
    """Folders that the workload has prepared for its ranks."""
    code: str = ""
    """The digest of a user's workload file."""


SMALL_MODEL_BYTES = 100 << 20
