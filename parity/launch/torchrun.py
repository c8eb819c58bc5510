"""The command that starts a plan's ranks."""

import os
import signal
import sys

from parity.launch.nodes import Peers
from parity.launch.process import Command
from parity.training.plan import Plan


def ranks_command(package: str, plan: Plan, peers: Peers | None = None, first_gpu: int = 0) -> Command:
    """torchrun for every backend, since each framework's own launcher picks other threads, or no group at all."""
    recipe, peers = plan.recipe, peers or Peers()
    env = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(recipe.threads))
    if peers.count == 1:
        # Port 0 lets the system pick a free one, so two runs cannot race for it.
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    else:
        meeting = [f"--node-rank={peers.rank}", f"--master-addr={peers.host}", f"--master-port={peers.free_port()}"]
    if peers.on_loopback and "GLOO_SOCKET_IFNAME" not in os.environ:
        env["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    if first_gpu:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else list(map(str, range(first_gpu + recipe.devices)))
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[first_gpu:])
    words = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={peers.count}", *meeting]
    words += [f"--nproc-per-node={recipe.devices}", "-m", package, "--plan", str(plan.save())]
    return Command(words, env, orphaned=signal.SIGKILL)
