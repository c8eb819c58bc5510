"""What a workload gives, and the recipe that it is given. Importing this loads no framework."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    import torch

SMALL_MODEL_BYTES = 100 << 20


@dataclass(frozen=True)
class Recipe:
    """What to train, with every choice made."""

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
    def of(cls, values: dict[str, Any]) -> Recipe:
        common = {each.name for each in fields(cls)}
        own = {name: value for name, value in values.items() if name not in common}
        return cls(**{name: value for name, value in values.items() if name in common}, own=own)


@dataclass(frozen=True)
class Prepared:
    """What is known of a recipe's data and model before any rank starts."""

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


@dataclass
class Workload(ABC):
    """A model, its examples, its loss and its scores. The fields of a dataclass subclass are its own options."""

    presets: ClassVar[dict[str, dict[str, Any]]] = {"default": {}}
    """Values of recipe options and of its own, by preset. The first is the default.

    A value may be a function of the number of ranks.
    """
    best: ClassVar[tuple[str, ...]] = ()
    """Metrics whose highest value so far is reported too."""

    _recipe: ClassVar[Recipe]
    _prepared: ClassVar[Prepared]
    _free: ClassVar[tuple[str, ...]] = ()
    """Its options, besides paths, that a resumed run may change."""
    _saving: ClassVar[dict[str, int]] = {}
    _draws: ClassVar[bool] = True
    """Whether reading or collating examples may draw random numbers."""

    @property
    def recipe(self) -> Recipe:
        """The settled values of the recipe options, such as `seed` and `learning_rate`."""
        return self._recipe

    def prepare(self) -> None:  # noqa: B027
        """Download or write whatever `examples` and `build_model` read. It may be called more than once."""

    @abstractmethod
    def build_model(self) -> torch.nn.Module:
        """The model at the start of training. The random streams have just been seeded."""

    @abstractmethod
    def examples(self) -> tuple[Any, Any]:
        """The training and the validation examples, each with a length and indices.

        The global random streams are seeded for this call, and anew for each example that is read, so a data set may
        augment with them.
        """

    def collate(self, examples: list[Any]) -> Any:
        """A batch of these examples."""
        from torch.utils.data import default_collate

        return default_collate(examples)

    @abstractmethod
    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        """The mean loss of a training batch."""

    @abstractmethod
    def scores(self, model: Any, batch: Any) -> dict[str, torch.Tensor]:
        """Tensors with one row for each example of a validation batch."""

    def metrics(self, scores: dict[str, torch.Tensor]) -> dict[str, float]:
        """From the scores of all validation examples, in their order. By default, the mean of each."""
        return {name: float(values.double().mean()) for name, values in scores.items() if name != "prediction"}

    def build_optimizer(self, model: Any) -> torch.optim.Optimizer:
        """By default, as `--optimizer`, `--learning-rate` and `--fused` say."""
        import torch

        rate, fused = self.recipe.learning_rate, self.recipe.fused or None
        if self.recipe.optimizer == "adafactor":
            from transformers.optimization import Adafactor

            own = rate is None
            return Adafactor(model.parameters(), lr=rate, scale_parameter=own, relative_step=own, warmup_init=own)
        assert rate is not None
        kind = torch.optim.AdamW if self.recipe.optimizer == "adamw" else torch.optim.Adam
        return kind(model.parameters(), rate, fused=fused)

    def decay(self, done: int, total: int) -> float:
        """The share of the learning rate, after `done` of the `total` updates that follow the warm-up."""
        return 1.0

    def export(self, model: Any, folder: Path) -> None:
        """Write the trained model into this empty folder."""
        from safetensors.torch import save_file

        weights = {name: value.cpu().contiguous().clone() for name, value in model.state_dict().items()}
        save_file(weights, folder / "model.safetensors")

    def arrange(self, examples: Any, order: list[int]) -> list[int]:
        """An epoch's order of the training set, regrouped as you like. It must depend on nothing else."""
        return order

    def _survey(self) -> Prepared | None:
        """What a plan needs to know, if that can be told without a trial run."""
        return None

    @classmethod
    def _choose(cls, preset: dict[str, Any], named: dict[str, Any]) -> dict[str, Any]:
        """The recipe's values, from its preset's and those that the user named."""
        return preset | named

    @classmethod
    def _fallback(cls, named: dict[str, Any]) -> str | None:
        """The preset that stands in when a default source cannot be fetched."""
        return None
