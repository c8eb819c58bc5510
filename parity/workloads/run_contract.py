"""What every loop shares of the run contract in docs/workloads.md: the model, its schedule and the examples."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import Dataset

from parity.errors import UsageError
from parity.storage import atomically
from parity.workloads.interface import Recipe, Workload

AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def build_model(workload: Workload) -> Any:
    """The model at the start of the run: seeded, and in train mode."""
    seed_everything(workload.recipe.seed)
    model = workload.build_model()
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"build_model must return a torch.nn.Module, not {type(model).__name__}.")
    model.train()  # `from_pretrained` returns eval mode, and Lightning leaves it so.
    for parameter in model.parameters():
        # Memory-mapped weights are misaligned, which changes last bits unless a framework happens to copy them.
        parameter.data = parameter.data.clone()
    return model


class Objective(torch.nn.Module):
    """A workload's loss as a module. Wrapped in DDP, it lets the loss call the model in any way, and more than once."""

    def __init__(self, workload: Workload, model: torch.nn.Module) -> None:
        super().__init__()
        self.workload, self.model = workload, model

    def forward(self, batch: Any) -> torch.Tensor:
        return self.workload.loss(self.model, batch)


def stepped_by(optimizer: torch.optim.Optimizer) -> list[torch.nn.Parameter]:
    """Only these are clipped. Any other's gradient piles up, until a framework happens to clear it."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def build_schedule(workload: Workload, optimizer: torch.optim.Optimizer, length: int, done: int) -> LambdaLR | None:
    """A schedule of `length` updates, of which `done` are behind it. Step it once for each update."""
    warm_up = workload.recipe.warmup_steps
    if not workload.recipe.decay and not warm_up:
        return None

    def factor(step: int) -> float:
        step += done
        return step / warm_up if step < warm_up else workload.decay(step - warm_up, max(1, length - warm_up))

    return LambdaLR(optimizer, factor)


def export_model(workload: Workload, model: Any, folder: Path) -> None:
    with atomically(folder) as scratch:
        scratch.mkdir()
        workload.export(model, scratch)


def _seed_from(*keys: object) -> None:
    seed = xxhash.xxh3_64_intdigest(repr(keys).encode())
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)  # `torch.manual_seed` would reseed the GPUs too, and so their dropout.


@contextmanager
def _streams_restored() -> Iterator[None]:
    """Whatever is drawn inside leaves no mark on the streams that the model uses."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


class Drawn(NamedTuple):
    example: Any
    number: int


class Examples(Dataset[Drawn]):
    """What an example draws depends on the seed, the epoch and its index, and not on who reads it, or when.

    Otherwise a loader that fetches ahead, as Accelerate's does, would take the numbers that dropout was to get.
    """

    def __init__(self, workload: Workload, split: str, source: Any, limit: int | None = None) -> None:
        self.workload, self.split, self.source, self.epoch = workload, split, source, 0
        self.size = min(len(source), limit or len(source))

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Drawn:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Drawn]:
        if not self.workload._draws:
            return [Drawn(self.source[index], index) for index in indices]
        drawn = []
        with _streams_restored():
            for index in map(int, indices):
                _seed_from(self.workload.recipe.seed, self.split, self.epoch, index)
                drawn.append(Drawn(self.source[index], index))
        return drawn

    def arranged(self, order: list[int]) -> list[int]:
        """A shuffled order, with any grouping that the workload asks for."""
        return self.workload.arrange(self.source, order)

    def collate(self, drawn: list[Drawn]) -> Any:
        examples = [each.example for each in drawn]
        if not self.workload._draws:
            return self.workload.collate(examples)
        with _streams_restored():
            _seed_from(self.workload.recipe.seed, self.split, self.epoch, [each.number for each in drawn])
            return self.workload.collate(examples)


def load_examples(workload: Workload) -> tuple[Examples, Examples]:
    """The same on every rank."""
    with _streams_restored():
        _seed_from(workload.recipe.seed)
        both = workload.examples()
    if not (isinstance(both, tuple | list) and len(both) == 2 and all(hasattr(each, "__len__") for each in both)):
        raise UsageError("examples must return two data sets, for training and validation, each with a length.")
    train, validation = both
    return Examples(workload, "train", train), Examples(workload, "validation", validation, workload.recipe.eval_limit)


def epoch_order(recipe: Recipe, examples: Examples) -> list[int]:
    """The order of the whole training set in an epoch, before it is sharded."""
    if not recipe.shuffle:
        return examples.arranged(list(range(len(examples))))
    generator = torch.Generator().manual_seed(recipe.seed + examples.epoch)
    return examples.arranged(torch.randperm(len(examples), generator=generator).tolist())


def on_device(batch: Any, device: torch.device) -> Any:
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, dict):
        return {name: on_device(value, device) for name, value in batch.items()}
    if isinstance(batch, tuple | list):
        return getattr(batch, "_make", type(batch))(on_device(value, device) for value in batch)
    return batch
