"""Reads the `.pt` files of the original KGT5 script, without running any code from them."""

import argparse
import re
from pathlib import Path
from typing import Any

import torch

from parity.errors import UsageError


def read(path: Path) -> tuple[int, dict[str, torch.Tensor], dict[int, dict[str, Any]]]:
    """The step count, the weights and the optimizer's moments."""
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
