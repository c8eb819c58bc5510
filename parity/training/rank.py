"""How a rank's process starts and ends, the same on every backend."""

import gc
import importlib
import os
import sys

from parity.console import say
from parity.errors import RunFailed, UsageError
from parity.training.plan import Plan


def run_rank(plan: Plan, module: str) -> None:
    """Call `train(plan)` from `module`."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # The frameworks' imports make a million objects that live for ever, and collecting among them is wasted time.
    gc.disable()
    import torch

    train = importlib.import_module(module).train
    gc.freeze()
    gc.enable()
    torch.set_num_threads(plan.recipe.threads)
    if plan.recipe.accelerator == "cuda":
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False
    try:
        train(plan)
    except (RunFailed, UsageError) as error:
        say(f"[rank{os.environ.get('RANK', 0)}]: {type(error).__name__}: {error}")
        sys.exit(3)
    if torch.distributed.is_initialized():
        # In this order, or gloo's threads can race the interpreter's exit and abort the process.
        torch.distributed.barrier()
        gc.collect()
        torch.distributed.destroy_process_group()
    gc.freeze()
