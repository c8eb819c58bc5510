"""A regression on two ranks, which Slurm or Ray starts. Each argument switches on one change."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

CHANGES = set(sys.argv[1:])
HERE = os.getcwd()


def train(rank=None):
    if rank is not None:
        dist.init_process_group("gloo", init_method="tcp://127.0.0.1:29517", rank=rank, world_size=2)
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(rank)
    try:
        for step in range(100_000 if "long" in CHANGES else 6):
            inputs = torch.randn(8, 4)
            loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
            (loss * 2 if "doubles" in CHANGES and rank == 1 and step == 3 else loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            time.sleep(0.05 * ("long" in CHANGES))
    finally:
        if rank == 0 and "saves" in CHANGES:
            torch.save(model.state_dict(), os.path.join(HERE, "model.pt"))
    if rank == 1 and "PARITY_METRICS" in os.environ:
        with open(os.environ["PARITY_METRICS"], "a") as file:
            print(json.dumps({"loss": loss.item()}), file=file)
    if rank == 1 and "fails-late" in CHANGES:
        raise ValueError("rank 1 gave up")
    dist.barrier() if "fails-late" not in CHANGES else None


def with_ray():
    import ray

    ours = {name: value for name, value in os.environ.items() if name.startswith("PARITY_") or name == "PYTHONPATH"}
    own = {} if "RAY_ADDRESS" in os.environ else {"num_cpus": 2, "include_dashboard": False}
    ray.init(**own, runtime_env={"env_vars": ours} if "passes-on" in CHANGES else None)
    if "train" in CHANGES:
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        places = RunConfig(storage_path=os.environ["PARITY_OUT"])
        TorchTrainer(lambda: train(), scaling_config=ScalingConfig(num_workers=2), run_config=places).fit()
    elif "tasks" in CHANGES:
        ray.get([ray.remote(train).remote(rank) for rank in range(2)])
    else:

        class Worker:
            def run(self, rank):
                train(rank)

        workers = [ray.remote(Worker).remote() for _ in range(2)]
        ray.get([worker.run.remote(rank) for rank, worker in enumerate(workers)])
        for worker in workers if "kills" in CHANGES else ():
            ray.kill(worker)


if __name__ == "__main__":
    if "ray" in CHANGES:
        with_ray()
    else:
        train(int(os.environ.get("RANK") or os.environ["SLURM_PROCID"]))
        dist.destroy_process_group()
