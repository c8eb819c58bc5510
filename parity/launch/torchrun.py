"""Which accelerator a workload's ranks get, and the command that starts them."""

import json
import os
import shutil
import signal
import subprocess
import sys
from functools import cache

from parity.console import plural, say
from parity.errors import UsageError
from parity.launch.nodes import Peers
from parity.launch.process import Command

_ASK = """
import json, torch
count = torch.cuda.is_available() and torch.cuda.device_count()
print(json.dumps([torch.cuda.get_device_name(n) for n in range(count)]))
"""


@cache
def gpus() -> list[str]:
    """The names of those that torch sees, and so only those in CUDA_VISIBLE_DEVICES."""
    has_driver = os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/kfd") or shutil.which("nvidia-smi")
    if not has_driver or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return []
    # In another process, so that this one neither imports torch nor holds a GPU.
    answer = subprocess.run([sys.executable, "-c", _ASK], capture_output=True, text=True)
    return [] if answer.returncode else list(json.loads(answer.stdout.splitlines()[-1]))


def choose_accelerator(asked: str | None, devices: int) -> str:
    count = 0 if asked == "cpu" else len(gpus())
    if devices <= count:
        return "cuda"
    if asked not in (None, "auto", "cpu"):
        raise UsageError(
            f"--devices {devices} on CUDA needs {plural(devices, 'GPU')}, and torch sees {count}. "
            "Ask for fewer, or use --accelerator cpu."
        )
    if count:
        say(f"Training on the CPU: there are {devices} ranks, and {plural(count, 'GPU')}. --devices {count} uses CUDA.")
    return "cpu"


def device_settings(accelerator: str) -> dict[str, str]:
    """Environment variables, the same for every backend."""
    if accelerator == "cpu":
        return {"CUDA_VISIBLE_DEVICES": ""}  # Or Lightning starts CUDA all the same.
    # These cards have no peer-to-peer link. With older drivers, Accelerate refuses to start unless NCCL is told so.
    lacks_a_link = len(gpus()) > 1 and any("RTX 40" in name for name in gpus())
    return {name: "1" for name in ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE") if lacks_a_link and name not in os.environ}


def torchrun(
    program: list[str], devices: int, threads: int, peers: Peers, accelerator: str, launcher: list[str]
) -> Command:
    """`launcher` is the module that takes torchrun's arguments, with any of its own."""
    env = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads)) | device_settings(accelerator)
    if peers.count == 1:
        # Port 0 lets the system pick a free one, so two runs cannot race for it.
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    else:
        meeting = [f"--node-rank={peers.rank}", f"--master-addr={peers.host}", f"--master-port={peers.free_port()}"]
    if peers.on_loopback and "GLOO_SOCKET_IFNAME" not in os.environ:
        env["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    words = [sys.executable, "-m", *launcher, f"--nnodes={peers.count}", *meeting]
    words += [f"--nproc-per-node={devices}", *program]
    return Command(words, env, orphaned=signal.SIGKILL)
