"""Training state into and out of a checkpoint. Each backend calls this from its own extension point."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file

from parity.training.checkpoint import kgt5_pt, random_state, store
from parity.training.journal import Position
from parity.training.plan import SAVING, Plan
from parity.workloads.models import seed_everything

Tensors = dict[str, torch.Tensor]


class RankState(NamedTuple):
    """What differs from rank to rank. Batch norm's statistics do, since DDP is told not to broadcast buffers."""

    random: dict[str, Any]
    buffers: Tensors

    @classmethod
    def capture(cls, model: torch.nn.Module) -> "RankState":
        return cls(random_state.capture(), {name: value.cpu() for name, value in model.named_buffers()})


def _apart(tensors: Tensors) -> Tensors:
    """safetensors refuses views of one block, such as an LSTM's weights on a GPU."""
    return {
        name: value
        if value.is_contiguous() and value.untyped_storage().nbytes() == value.nbytes
        else value.contiguous().clone()
        for name, value in tensors.items()
    }


def _once(weights: dict[str, Any]) -> Tensors:
    """Tied weights are stored under their first name."""
    first: dict[object, str] = {}
    for name, value in weights.items():
        if torch.is_tensor(value):
            first.setdefault((value.data_ptr(), value.shape, value.stride()) if value.numel() else name, name)
    return {name: weights[name] for name in first.values()}


def _own_buffers(weights: dict[str, Any], ranks: list[RankState]) -> Tensors:
    """Rank 0's that are not in the state dict, and each other rank's that differ from rank 0's."""
    base = ranks[0].buffers
    return {
        f"{rank}.{name}": value.clone()
        for rank, state in enumerate(ranks)
        for name, value in state.buffers.items()
        if (name not in base or not torch.equal(value, base[name]) if rank else name not in weights)
    }


def save(
    plan: Plan,
    position: Position,
    weights: dict[str, Any],
    optimizer: torch.optim.Optimizer,
    scaler: dict[str, Any] | None,
    ranks: list[RankState],
) -> None:
    """Call on rank 0, with the state dicts of the model and the scaler."""
    assert plan.checkpoints and len(ranks) == plan.recipe.ranks
    entries = {
        f"{index}.{name}": value
        for index, moments in optimizer.state_dict()["state"].items()
        for name, value in moments.items()
    }
    tensors = {key: value for key, value in entries.items() if isinstance(value, torch.Tensor)}

    def write_tensors(folder: Path) -> None:
        save_file(_apart(_once(weights)), folder / store.WEIGHTS)
        save_file(_apart(tensors), folder / store.OPTIMIZER)
        save_file(_apart(_own_buffers(weights, ranks)), folder / store.BUFFERS)

    state = {
        "recipe": plan.recipe.values(),
        "saving": {name: getattr(plan, name) for name in SAVING},
        "data": plan.prepared.digest,
        "code": plan.prepared.code,
        "position": asdict(position),
        "schedule": {"done": position.update, "length": plan.schedule_length},
        "optimizer": {key: value for key, value in entries.items() if key not in tensors},
        "optimizer_class": type(optimizer).__name__,
        "scaler": scaler,
        "random": [rank.random for rank in ranks],
    }
    store.write(Path(plan.checkpoints), position.update, state, write_tensors, plan.max_checkpoints)


def _by_number(entries: dict[str, Any]) -> dict[int, dict[str, Any]]:
    found: dict[int, dict[str, Any]] = {}
    for key, value in entries.items():
        number, _, name = key.partition(".")
        found.setdefault(int(number), {})[name] = value
    return found


@dataclass
class Start:
    """Where a run starts. For a new run it is empty, and restores nothing."""

    seed: int
    position: Position = field(default_factory=Position)
    weights: Tensors = field(default_factory=dict)
    moments: dict[int, dict[str, Any]] = field(default_factory=dict)
    optimizer: str | None = None
    """Its class, where that is known."""
    scaler: dict[str, Any] | None = None
    random: list[dict[str, Any]] | None = None
    buffers: dict[int, Tensors] = field(default_factory=dict)

    @classmethod
    def load(cls, plan: Plan) -> "Start":
        seed = plan.recipe.seed
        if plan.start is None:
            return cls(seed)
        if (path := Path(plan.start)).is_file():
            steps, weights, moments = kgt5_pt.read(path)
            return cls(seed, Position(steps), weights, moments)
        state = store.read_state(path, verify=False)  # The launcher has verified it.
        moments = _by_number(state["optimizer"] | load_file(path / store.OPTIMIZER))
        position = Position(**state["position"]) if plan.exact else Position(state["position"]["update"])
        start = cls(seed, position, load_file(path / store.WEIGHTS), moments, state.get("optimizer_class"))
        if plan.exact:
            start.scaler, start.random = state["scaler"], state["random"]
            start.buffers = _by_number(load_file(path / store.BUFFERS)) if store.BUFFERS in state["files"] else {}
        return start

    def take_weights(self) -> Tensors:
        """Load them without `strict`, since tied weights have one entry. The launcher has checked that they fit."""
        weights, self.weights = self.weights, {}
        return weights

    def restore_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Settings stay the recipe's."""
        if self.moments:
            moments = {
                index: {name: value.clone() if torch.is_tensor(value) else value for name, value in entry.items()}
                for index, entry in self.moments.items()
            }
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
            self.moments = {}

    def restore_rank(self, rank: int, model: torch.nn.Module) -> None:
        """Call once DDP is set up. Nothing may draw or reseed between this and the first batch."""
        present, device = dict(model.named_buffers()), next(model.parameters()).device
        for name, saved in (self.buffers.get(0, {}) | self.buffers.get(rank, {})).items():
            owner, _, attribute = name.rpartition(".")
            if name not in present or present[name].shape != saved.shape:  # A cache that grows, say.
                setattr(model.get_submodule(owner), attribute, saved.to(device, copy=True))
            elif not torch.equal(present[name].cpu(), saved):
                present[name].copy_(saved)
        if self.random:
            random_state.restore(self.random[rank])
        else:
            seed_everything(self.seed + rank)
