"""Which accelerator a run gets."""

import os
import shutil
import subprocess
import sys
from functools import cache

from parity.console import plural
from parity.errors import UsageError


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
            f"--devices {devices} on CUDA needs {plural(devices, 'GPU')}, and torch sees {count_gpus()}. "
            "Ask for fewer, or use --accelerator cpu."
        )
    return "cuda"
