"""Builds and exports a recipe's model."""

import random
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from parity.storage import atomically
from parity.workloads.prepare import Prepared
from parity.workloads.recipe import Recipe


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def model_class(recipe: Recipe) -> Any:
    if recipe.workload == "kgt5":
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForSequenceClassification


def build_model(recipe: Recipe, prepared: Prepared) -> Any:
    """The model at the start of the run: seeded, in fp32 and in train mode."""
    config, kind = transformers.AutoConfig.from_pretrained(prepared.folder), model_class(recipe)
    seed_everything(recipe.seed)
    if prepared.weights is None:
        return kind.from_config(config, dtype=torch.float32).train()
    model = kind.from_pretrained(prepared.weights, config=config, dtype=torch.float32, ignore_mismatched_sizes=True)
    for parameter in model.parameters():
        # Memory-mapped weights are misaligned, which changes last bits unless a framework happens to copy them.
        parameter.data = parameter.data.clone()
    return model.train()


def export_model(model: Any, prepared: Prepared, folder: Path) -> None:
    """Save the model and its tokenizer for `from_pretrained`."""
    with atomically(folder) as scratch:
        model.save_pretrained(scratch)
        shutil.copytree(Path(prepared.folder, "tokenizer"), scratch, dirs_exist_ok=True)
