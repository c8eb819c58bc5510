"""The command that starts a group of ranks."""

import os
import signal
import sys

from parity.launch.devices import device_settings
from parity.launch.nodes import Peers
from parity.launch.process import Command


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
