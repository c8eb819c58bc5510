"""How a plan's ranks start and end, the same on every backend."""

import ctypes
import gc
import importlib
import os
import platform
import sys

from parity.console import say
from parity.errors import RunFailed, UsageError
from parity.launch.nodes import Peers
from parity.launch.process import Command
from parity.launch.torchrun import torchrun
from parity.training import forking
from parity.training.plan import Plan
from parity.workloads.registry import BUILT_IN

_FOR_BUILT_IN = ("transformers.modeling_utils", "transformers.models.auto.modeling_auto")
"""A user's workload is imported only in its ranks, since it may start threads."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def ranks_command(package: str, plan: Plan, peers: Peers | None = None) -> Command:
    """torchrun for every backend, since each framework's own launcher picks other threads, or no group at all."""
    recipe, launcher, program = plan.recipe, ["torch.distributed.run"], ["-m", package]
    if recipe.accelerator == "cpu" and sys.platform == "linux":  # Neither CUDA nor macOS survives a fork.
        modules = [f"{package}.train", *(_FOR_BUILT_IN if recipe.workload in BUILT_IN else ())]
        launcher, program = [forking.__name__, "--import", ",".join(modules)], [forking.PATH, package]
    words = [*program, "--plan", str(plan.save())]
    return torchrun(words, recipe.devices, recipe.threads, peers or Peers(), recipe.accelerator, launcher)


def _keep_freed_memory() -> None:
    """glibc gives freed tensors back to the kernel, and faulting them in again is a fifth of a small model's step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that it allows.


def run_rank(plan: Plan, module: str) -> None:
    """Call `train(plan)` from `module`."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Or deterministic algorithms refuse cuBLAS.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Or each forked loader worker prints a warning.
    _keep_freed_memory()
    # The frameworks' imports make a million objects that live for ever, and collecting among them is wasted time.
    gc.disable()
    import torch

    train = importlib.import_module(module).train
    gc.freeze()
    gc.enable()
    torch.set_num_threads(plan.recipe.threads)
    if plan.recipe.accelerator != "cpu":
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
