"""Checks before launch that what `--load-checkpoint` names fits the recipe's model and optimizer."""

from dataclasses import replace
from pathlib import Path

import torch

from parity.errors import UsageError
from parity.training.checkpoint import resume
from parity.training.checkpoint.state import Start
from parity.training.plan import Plan
from parity.workloads.examples import load_examples
from parity.workloads.models import build_model, stepped_by
from parity.workloads.registry import blamed


def check_fit(path: Path, plan: Plan) -> Path:
    """The checkpoint that `path` stands for: itself, or the newest of a run folder."""
    if path.is_dir():
        found, notices = resume.newest(path, "--load-checkpoint")
        assert found and found.folder
        path = found.folder
        plan.notices.extend(notices)
    start, recipe = Start.load(replace(plan, start=str(path))), plan.recipe
    with blamed(plan.reference):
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


def _check_moments(path: Path, start: Start, optimizer: torch.optim.Optimizer) -> None:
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
