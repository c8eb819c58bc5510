"""Training state into and out of a checkpoint. Each backend calls this from its own extension point."""

import argparse
import base64
import random
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from parity.errors import UsageError
from parity.training import checkpoints
from parity.training.plan import SAVING, Plan
from parity.training.progress import RunPosition
from parity.workloads.registry import user_code
from parity.workloads.run_contract import build_model, load_examples, seed_everything, stepped_by

Tensors = dict[str, torch.Tensor]


def _encode(state: torch.Tensor) -> str:
    return base64.b64encode(state.numpy().tobytes()).decode()


def _decode(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8)


def _random_state() -> dict[str, Any]:
    """This rank's, as JSON."""
    kind, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": [kind, np.asarray(keys).tolist(), *rest],
        "torch": _encode(torch.get_rng_state()),
        "cuda": _encode(torch.cuda.get_rng_state()) if torch.cuda.is_initialized() else None,
    }


def _set_random_state(state: dict[str, Any]) -> None:
    version, keys, gauss = state["python"]
    random.setstate((version, tuple(keys), gauss))
    np.random.set_state(tuple(state["numpy"]))
    torch.set_rng_state(_decode(state["torch"]))
    if state["cuda"]:
        torch.cuda.set_rng_state(_decode(state["cuda"]))


class RankState(NamedTuple):
    """What differs from rank to rank. Batch norm's statistics do, since DDP is told not to broadcast buffers."""

    random: dict[str, Any]
    buffers: Tensors

    @classmethod
    def capture(cls, model: torch.nn.Module) -> "RankState":
        return cls(_random_state(), {name: value.cpu() for name, value in model.named_buffers()})


def _unshared(tensors: Tensors) -> Tensors:
    """safetensors refuses views of one block, such as an LSTM's weights on a GPU."""
    return {
        name: value
        if value.is_contiguous() and value.untyped_storage().nbytes() == value.nbytes
        else value.contiguous().clone()
        for name, value in tensors.items()
    }


def _tied_once(weights: dict[str, Any]) -> Tensors:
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
    position: RunPosition,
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
        save_file(_unshared(_tied_once(weights)), folder / checkpoints.WEIGHTS)
        save_file(_unshared(tensors), folder / checkpoints.OPTIMIZER)
        save_file(_unshared(_own_buffers(weights, ranks)), folder / checkpoints.BUFFERS)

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
    checkpoints.write(Path(plan.checkpoints), position.update, state, write_tensors, plan.max_checkpoints)


def _by_number(entries: dict[str, Any]) -> dict[int, dict[str, Any]]:
    found: dict[int, dict[str, Any]] = {}
    for key, value in entries.items():
        number, _, name = key.partition(".")
        found.setdefault(int(number), {})[name] = value
    return found


@dataclass
class StartState:
    """Where a run starts. For a new run it is empty, and restores nothing."""

    seed: int
    position: RunPosition = field(default_factory=RunPosition)
    weights: Tensors = field(default_factory=dict)
    moments: dict[int, dict[str, Any]] = field(default_factory=dict)
    optimizer: str | None = None
    """Its class, where that is known."""
    scaler: dict[str, Any] | None = None
    random: list[dict[str, Any]] | None = None
    buffers: dict[int, Tensors] = field(default_factory=dict)

    @classmethod
    def load(cls, plan: Plan) -> "StartState":
        seed = plan.recipe.seed
        if plan.start is None:
            return cls(seed)
        if (path := Path(plan.start)).is_file():
            steps, weights, moments = _read_kgt5_file(path)
            return cls(seed, RunPosition(steps), weights, moments)
        state = checkpoints.read_state(path, verify=False)  # The launcher has verified it.
        moments = _by_number(state["optimizer"] | load_file(path / checkpoints.OPTIMIZER))
        position = RunPosition(**state["position"]) if plan.exact else RunPosition(state["position"]["update"])
        start = cls(seed, position, load_file(path / checkpoints.WEIGHTS), moments, state.get("optimizer_class"))
        if plan.exact:
            start.scaler, start.random = state["scaler"], state["random"]
            start.buffers = (
                _by_number(load_file(path / checkpoints.BUFFERS)) if checkpoints.BUFFERS in state["files"] else {}
            )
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
            _set_random_state(self.random[rank])
        else:
            seed_everything(self.seed + rank)


def _read_kgt5_file(path: Path) -> tuple[int, dict[str, torch.Tensor], dict[int, dict[str, Any]]]:
    """The step count, weights and moments in a `.pt` file of the original KGT5 script. No code in it is run."""
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can fail in any way.
        if forbidden := re.search(r"GLOBAL (\S+)", str(error)):
            raise UsageError(f"{path} holds a pickled {forbidden[1]}, which is not safe to load.") from None
        raise UsageError(f"{path} is damaged, or is not a file that torch.save wrote.") from None
    whole = saved if isinstance(saved, dict) and "model" in saved else {"model": saved}
    weights, steps, optimizer = whole["model"], whole.get("steps", 0), whole.get("optimizer") or {}
    moments = optimizer.get("state", {}) if isinstance(optimizer, dict) else None
    if not (
        isinstance(weights, dict)
        and weights
        and all(isinstance(name, str) and torch.is_tensor(value) for name, value in weights.items())
        and isinstance(steps, int)
        and steps >= 0
        and isinstance(moments, dict)
        and all(isinstance(entry, dict) for entry in moments.values())
    ):
        raise UsageError(f"{path} is neither a state dict nor a KGT5 checkpoint with steps, model and optimizer.")
    return steps, {name.removeprefix("module."): value for name, value in weights.items()}, moments


def check_fit(path: Path, plan: Plan) -> Path:
    """Checks before launch that a checkpoint fits the recipe's model and optimizer.

    Returns the one that `path` stands for: itself, or the newest of a run folder.
    """
    if path.is_dir():
        found, notices = checkpoints.newest(path, "--load-checkpoint")
        assert found and found.folder
        path = found.folder
        plan.notices.extend(notices)
    start, recipe = StartState.load(replace(plan, start=str(path))), plan.recipe
    with user_code(plan.reference):
        load_examples(plan.workload)
        model = build_model(plan.workload)
        optimizer = plan.workload.build_optimizer(model)
    _check_weights(path, start.weights, model)
    _check_moments(path, start, optimizer)
    if plan.exact:
        return path
    done = start.position.update
    if recipe.max_steps and recipe.max_steps <= done:
        raise UsageError(f"{path} is at update {done}, and --max-steps {recipe.max_steps} counts those too. Raise it.")
    if recipe.decay and plan.schedule_length <= done:
        raise UsageError(
            f"{path} is at update {done}, and this recipe's learning rate reaches zero at {plan.schedule_length}. "
            "Raise --epochs, or start afresh from the run's exported model."
        )
    return path


def _check_weights(path: Path, weights: dict[str, torch.Tensor], model: torch.nn.Module) -> None:
    shapes = {name: tuple(value.shape) for name, value in model.state_dict().items()}
    problems = [
        f"{name} has shape {tuple(value.shape)} there and {shapes[name]} here"
        for name, value in weights.items()
        if name in shapes and shapes[name] != tuple(value.shape)
    ]
    problems += [f"it lacks {name}" for name, _ in model.named_parameters() if name not in weights]
    problems += [f"the model has no {name}" for name in weights if name not in shapes]
    if problems:
        more = f", and {len(problems) - 1} more" if len(problems) > 1 else ""
        raise UsageError(
            f"{path} does not fit this model: {problems[0]}{more}. Give the preset and the options that it was "
            "trained with (the original KGT5 script's is --preset full)."
        )
    first_names: dict[int, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(id(parameter), name)
        if first != name and name in weights and not torch.equal(weights[first], weights[name]):
            raise UsageError(f"{path} does not fit this model: {name} and {first} differ there, and are tied here.")


def _check_moments(path: Path, start: StartState, optimizer: torch.optim.Optimizer) -> None:
    parameters = stepped_by(optimizer)
    name = type(optimizer).__name__
    for index, entry in start.moments.items():
        saved = "adafactor" if "RMS" in entry else "adam" if "exp_avg" in entry else "another optimizer"
        if start.optimizer and start.optimizer != name and not {start.optimizer, name} <= {"Adam", "AdamW"}:
            raise UsageError(f"{path} holds the state of {start.optimizer.lower()}, and this run uses {name}.")
        if start.optimizer is None and saved not in name.lower():
            raise UsageError(f"{path} holds the state of {saved}, and this run uses {name}.")
        moment = entry.get("exp_avg_sq")
        if index not in range(len(parameters)) or (moment is not None and moment.shape != parameters[index].shape):
            raise UsageError(f"{path} does not fit this model: its optimizer state is for other parameters.")
