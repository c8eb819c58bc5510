"""A regression on two ranks: bare DDP, Lightning or Accelerate. Each other argument switches on one change."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

CHANGES, SHADOWS = set(sys.argv[1:]), []


def build():
    torch.manual_seed(1)
    inputs = torch.randn(48, 5)
    net = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 1))
    return net, TensorDataset(inputs, inputs.sum(1, keepdim=True))


def bare(rank=None, meeting=None):
    dist.init_process_group("gloo", **({"init_method": meeting, "rank": rank, "world_size": 2} if meeting else {}))
    rank, (net, data) = dist.get_rank(), build()
    if "sharded" in CHANGES:
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(net, mesh=dist.init_device_mesh("cpu", (2,)))
    else:
        model = net if CHANGES & {"unwrapped", "averages-by-hand"} else nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    if CHANGES & {"average", "quick-average"}:
        SHADOWS.extend(each.detach().clone() for each in net.parameters())
    sampler = DistributedSampler(data, seed=0, rank=0 if "same-share" in CHANGES else rank)
    torch.manual_seed(rank)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for inputs, targets in DataLoader(data, 6, sampler=sampler, generator=torch.Generator()):
            if "rank-1-mislabelled" in CHANGES and rank == epoch == 1:
                targets = targets + 1
            nn.functional.mse_loss(model(inputs), targets).backward()
            for parameter in net.parameters() if "averages-by-hand" in CHANGES else ():
                dist.all_reduce(parameter.grad.div_(2))
            optimizer.step()
            optimizer.zero_grad()
            for shadow, weight in zip(SHADOWS, net.parameters(), strict=False):
                shadow.lerp_(weight.detach(), 0.5 if "quick-average" in CHANGES else 0.1)
    if "rank-1-flips-a-bit" in CHANGES and rank == 1:
        net[0].weight.data.view(torch.int32)[0, 0] ^= 1
    dist.barrier()
    dist.destroy_process_group()


def with_lightning():
    import lightning as L

    net, data = build()

    class Regression(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = net

        def on_train_start(self):
            torch.manual_seed(self.global_rank)

        def training_step(self, batch, index):
            return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    trainer = L.Trainer(accelerator="cpu", devices=2, max_epochs=2, logger=False, enable_checkpointing=False)
    trainer.fit(Regression(), DataLoader(data, 6, shuffle=True, generator=torch.Generator()))


def with_accelerate():
    from accelerate import Accelerator

    accelerator, (net, data) = Accelerator(cpu=True), build()
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    model, optimizer, loader = accelerator.prepare(net, optimizer, DataLoader(data, 6, shuffle=True))
    for _ in range(2):
        for inputs, targets in loader:
            accelerator.backward(nn.functional.mse_loss(model(inputs), targets))
            optimizer.step()
            optimizer.zero_grad()
    accelerator.end_training()


if __name__ == "__main__":
    if "lightning" in CHANGES:
        with_lightning()
    elif "accelerate" in CHANGES:
        with_accelerate()
    elif "forks" in CHANGES:
        meeting = f"file://{os.path.abspath(f'meeting-{os.getpid()}')}"
        torch.multiprocessing.start_processes(bare, (meeting,), nprocs=2, start_method="fork")
    else:
        bare()
