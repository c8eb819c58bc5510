"""Which accelerator a run gets, and how many runs a machine can hold."""

import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import psutil

from parity.errors import UsageError
from parity.training.plan import Plan
from parity.workloads.sources import weight_files

_SMALL_MODEL_BYTES = 100 << 20
_BYTES_FOR_A_SMALL_RANK = 2 << 30


@cache
def count_gpus() -> int:
    if not (os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/kfd") or shutil.which("nvidia-smi")):
        return 0
    # In another process, so that this one neither imports torch nor holds a GPU.
    code = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"
    answer = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    return int(answer[-1]) if answer and answer[-1].isdigit() else 0


def choose_accelerator(asked: str | None, devices: int) -> str:
    if asked == "cpu" or (asked in (None, "auto") and not count_gpus()):
        return "cpu"
    if devices > count_gpus():
        raise UsageError(
            f"--devices {devices} on CUDA needs {devices} GPU{'s' * (devices > 1)}, and torch sees {count_gpus()}. "
            "Ask for fewer, or use --accelerator cpu."
        )
    return "cuda"


def copies_fit(plan: Plan, copies: int) -> bool:
    """Whether so many runs of a plan surely fit in main memory at once. Only a small model's needs are known."""
    recipe, weights = plan.recipe, plan.prepared.weights
    size = sum(file.stat().st_size for file in weight_files(Path(weights))) if weights else 0
    small = not recipe.model_size and size < _SMALL_MODEL_BYTES
    return small and psutil.virtual_memory().available > copies * recipe.devices * _BYTES_FOR_A_SMALL_RANK
