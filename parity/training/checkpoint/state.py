"""Training state into and out of a checkpoint. Each backend calls this from its own hooks."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from parity.training.checkpoint import kgt5_pt, random_state, store
from parity.training.journal import Position
from parity.training.plan import SAVING, Plan
from parity.workloads.models import seed_everything


def save(
    plan: Plan,
    position: Position,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    scaler: Any,
    random_states: list[dict[str, Any]],
) -> None:
    """Call on one rank, with every rank's `random_state.capture()`."""
    assert plan.checkpoints and len(random_states) == plan.recipe.ranks
    entries = {
        f"{index}.{name}": value
        for index, moments in optimizer.state_dict()["state"].items()
        for name, value in moments.items()
    }
    tensors = {key: value.contiguous() for key, value in entries.items() if isinstance(value, torch.Tensor)}

    def write_tensors(folder: Path) -> None:
        # Tied weights are stored once, under their first name.
        once = {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
        weights = {name: value.contiguous() for name, value in model.state_dict().items() if name in once}
        save_file(weights, folder / store.WEIGHTS)
        save_file(tensors, folder / store.OPTIMIZER)

    state = {
        "recipe": asdict(plan.recipe),
        "saving": {name: getattr(plan, name) for name in SAVING},
        "data": plan.prepared.digest,
        "position": asdict(position),
        "schedule": {"done": position.update, "length": plan.schedule_length},
        "optimizer": {key: value for key, value in entries.items() if key not in tensors},
        "scaler": scaler.state_dict() if scaler else None,
        "random": random_states,
    }
    store.write(Path(plan.checkpoints), position.update, state, write_tensors, plan.max_checkpoints)


@dataclass
class Start:
    """Where a run starts. For a new run it is empty, and restores nothing."""

    seed: int
    position: Position = field(default_factory=Position)
    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    moments: dict[int, dict[str, Any]] = field(default_factory=dict)
    scaler: dict[str, Any] | None = None
    random: list[dict[str, Any]] | None = None

    @classmethod
    def load(cls, plan: Plan) -> "Start":
        seed = plan.recipe.seed
        if plan.start is None:
            return cls(seed)
        if (path := Path(plan.start)).is_file():
            steps, weights, moments = kgt5_pt.read(path)
            return cls(seed, Position(steps), weights, moments)
        state = store.read_state(path, verify=False)  # The launcher has verified it.
        start = cls(seed, Position(state["position"]["update"]), load_file(path / store.WEIGHTS))
        for key, value in (state["optimizer"] | load_file(path / store.OPTIMIZER)).items():
            index, _, name = key.partition(".")
            start.moments.setdefault(int(index), {})[name] = value
        if plan.exact:
            start.position, start.scaler, start.random = Position(**state["position"]), state["scaler"], state["random"]
        return start

    def restore_model(self, model: torch.nn.Module) -> None:
        if self.weights:
            # Not strict, since tied weights have one entry; the launcher has checked that the checkpoint fits.
            model.load_state_dict(self.weights, strict=False)
            self.weights = {}

    def restore_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Settings stay the recipe's. Call it before the schedule is built."""
        if self.moments:
            moments = {
                index: {name: value.clone() if torch.is_tensor(value) else value for name, value in entry.items()}
                for index, entry in self.moments.items()
            }
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
            self.moments = {}

    def restore_scaler(self, scaler: Any) -> None:
        if scaler and self.scaler:
            scaler.load_state_dict(self.scaler)

    def seed_rank(self, rank: int) -> None:
        """Call once DDP is set up. Nothing may draw or reseed between this and the first batch."""
        if self.random:
            random_state.restore(self.random[rank])
        else:
            seed_everything(self.seed + rank)
