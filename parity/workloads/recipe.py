"""A recipe with every choice made, and the presets that make the choices."""

import os
from dataclasses import dataclass
from typing import Any

from parity.errors import UsageError
from parity.workloads.options import RecipeOptions

SMALL_BERT = "google/bert_uncased_L-2_H-128_A-2"
INPUT_LIMIT, ANSWER_LIMIT = 128, 32


@dataclass(frozen=True)
class Recipe:
    workload: str
    preset: str
    devices: int
    ranks: int
    accelerator: str
    threads: int
    seed: int
    epochs: int
    batch_size: int
    optimizer: str
    learning_rate: float | None
    """None only for Adafactor, which then sets its own."""
    model: str | None = None
    """Pretrained weights to start from; without them, the weights are random."""
    model_size: str | None = None
    data: str | None = None
    dataset: str | None = None
    max_steps: int | None = None
    warmup_steps: int = 0
    decay: bool = False
    shuffle: bool = True
    fused: bool = False
    accumulate: int = 1
    clip: float | None = None
    precision: str = "fp32"
    padding: str = "longest"
    num_workers: int = 0
    eval_limit: int | None = None
    mrr: bool = False


def _mrpc(preset: str, ranks: int) -> dict[str, Any]:
    common = {"seed": 42, "batch_size": 16, "optimizer": "adamw", "warmup_steps": 100 // ranks, "decay": True}
    presets: dict[str, dict[str, Any]] = {
        "full": {"model": "google-bert/bert-base-cased", "epochs": 3, "learning_rate": 2e-5, "padding": "max"},
        "quick": {"model": SMALL_BERT, "epochs": 1, "learning_rate": 3e-4},
        "offline": {"epochs": 2, "learning_rate": 5e-3, "batch_size": 8, "warmup_steps": 2},
    }
    return common | presets[preset]


def _polarity(preset: str, ranks: int) -> dict[str, Any]:
    common = {"seed": 1234, "batch_size": 64, "optimizer": "adam", "shuffle": False}
    presets: dict[str, dict[str, Any]] = {
        "full": {"model": "google-bert/bert-base-uncased", "epochs": 10, "learning_rate": 2e-5 * ranks},
        "quick": {"model": SMALL_BERT, "epochs": 1, "learning_rate": 2e-4 * ranks},
        "offline": {"epochs": 2, "learning_rate": 3e-3, "batch_size": 8},
    }
    return common | presets[preset]


def _kgt5(preset: str, ranks: int) -> dict[str, Any]:
    common = {"seed": 42, "batch_size": 64, "optimizer": "adam"}
    original = {"dataset": "codex-m", "model_size": "small", "optimizer": "adafactor", "num_workers": 3}
    presets: dict[str, dict[str, Any]] = {
        "full": original | {"epochs": 5, "learning_rate": None},
        "quick": {"dataset": "codex-s", "epochs": 1, "learning_rate": 3e-3},
        "offline": {"epochs": 2, "learning_rate": 5e-3, "batch_size": 8},
    }
    return common | presets[preset]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def make_recipe(workload: str, options: RecipeOptions, accelerator: str, nodes: int = 1) -> Recipe:
    preset, devices = options.preset or "quick", options.devices or 1
    values = {"mrpc": _mrpc, "polarity": _polarity, "kgt5": _kgt5}[workload](preset, devices * nodes)
    values["threads"] = 1 if preset == "offline" else max(1, cores() // devices)
    if workload == "kgt5" and options.optimizer == "adafactor":
        values["learning_rate"] = None
    if options.model:
        values["model_size"] = None
    values |= options.named()
    values |= {"preset": preset, "devices": devices, "ranks": devices * nodes, "accelerator": accelerator}
    if options.data:
        values["data"] = str(options.data.expanduser().absolute())
    if options.model and os.path.isdir(os.path.expanduser(options.model)):
        values["model"] = os.path.abspath(os.path.expanduser(options.model))
    recipe = Recipe(workload=workload, **values)
    _check(recipe)
    return recipe


def _check(recipe: Recipe) -> None:
    adafactor, own_rate = recipe.optimizer == "adafactor", recipe.learning_rate is None
    fp16 = recipe.precision == "fp16"
    rules = {
        f"--optimizer {recipe.optimizer} needs a --learning-rate": own_rate and not adafactor,
        "--warmup-steps needs a --learning-rate, as Adafactor otherwise sets its own": own_rate and recipe.warmup_steps,
        "--fused needs --optimizer adam or adamw": recipe.fused and adafactor,
        "--precision fp16 needs CUDA; on a CPU use bf16": fp16 and recipe.accelerator == "cpu",
        "--fused cannot go with both fp16 and --clip, as Lightning would clip scaled gradients": (
            fp16 and recipe.fused and recipe.clip
        ),
    }
    if problems := [message for message, broken in rules.items() if broken]:
        raise UsageError("; ".join(problems) + ".")
