"""Faults that one run shows by itself, and sound habits that look like them. Each word switches one on."""

import copy
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils import data

WORDS = set(sys.argv[1:])
world, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
torch.manual_seed(0)
train_set, held = (data.TensorDataset(torch.randn(count, 4), torch.randint(2, (count,))) for count in (70, 21))
norm = nn.InstanceNorm1d(2) if "instance-norm" in WORDS else nn.BatchNorm1d(2)
layers = nn.Linear(4, 8), nn.Unflatten(1, (2, 4)), norm, nn.Flatten(), nn.Dropout(0.1 * ("dropout" in WORDS))
net = nn.Sequential()
net.body, net.head = nn.Sequential(*layers), nn.Linear(8, 2)
draws = {
    "functional-dropout": nn.functional.dropout,
    "attention-dropout": lambda x: nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1),
    "samples-a-latent": lambda x: nn.functional.dropout(x, training=net.training) + torch.randn_like(x),
}
for word in WORDS & draws.keys():
    net.body.register_forward_hook(lambda module, inputs, x, draw=draws[word]: draw(x))
if "cancelled-bias" in WORDS:
    net.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))

stored = {name: value + value.is_floating_point() / 9 for name, value in net.state_dict().items()}
states = {
    "compiled-keys": {f"_orig_mod.{name}": value for name, value in stored.items()},
    "bare-keys": {name.removeprefix("body."): value for name, value in stored.items()},
    "whole-checkpoint": {"model": stored, "epoch": 3},
    "new-head": {name.replace("head", "old_head"): value for name, value in stored.items()},
    "second-try": stored,
}
for word, state in states.items():
    if word in WORDS:
        (copy.deepcopy(net) if "spare" in WORDS else net).load_state_dict(state, strict=False)
if "bf16" in WORDS:
    net.bfloat16()


class Stream(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        return (train_set[n] for n in range(70) if "shares" not in WORDS or n % worker.num_workers == worker.id)


class Noisy(data.Dataset):
    def __init__(self):
        self.own = torch.Generator()

    def __len__(self):
        return len(train_set)

    def __getitem__(self, index):
        generator = self.own.manual_seed(index) if "seeded-by-index" in WORDS else self.own if "own" in WORDS else None
        return train_set[index][0] + torch.randn(4, generator=generator) / 9, train_set[index][1]


sampler = data.RandomSampler(train_set)
if "weighted" in WORDS:
    sampler = data.WeightedRandomSampler(torch.rand(70), 30, generator=torch.Generator().manual_seed(rank))
elif world > 1 and ("accelerate" not in WORDS or "own-sampler" in WORDS):
    sampler = data.DistributedSampler(train_set, world, rank, seed=rank * ("seed-by-rank" in WORDS))
loader = data.DataLoader(train_set, 4, sampler=sampler, drop_last=True)
if "stream" in WORDS:
    loader = data.DataLoader(Stream(), 5, num_workers=2)
if "noisy" in WORDS:
    begin = (lambda worker: torch.manual_seed(0)) if "one-seed" in WORDS else None
    loader = data.DataLoader(Noisy(), 5, num_workers=2, worker_init_fn=begin)
validation = data.DataLoader(held, 4, sampler=data.DistributedSampler(held, world, rank) if "padded" in WORDS else None)
if "noisy-ranks" in WORDS:
    torch.manual_seed(rank * ("apart" in WORDS))
    loader = data.DataLoader(Noisy(), 5, sampler=sampler, num_workers=int("worker" in WORDS))
model, optimizer = net, torch.optim.SGD(net.parameters(), 1e-3)
if "accelerate" in WORDS:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, loader, validation = accelerator.prepare(net, loader, validation)
elif world > 1:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(net, broadcast_buffers=False)

dtype = net.head.weight.dtype
for x, y in loader:
    nn.functional.cross_entropy(model(x.to(dtype)), y).backward()
    optimizer.step()
    optimizer.zero_grad()
with torch.no_grad():
    if "refreshes" in WORDS:
        torch.optim.swa_utils.update_bn(loader, net)
    for _ in range(3 * ("samples" in WORDS)):
        net(torch.randn(4, 4))
    net.train("stays-in-train-mode" in WORDS)
    for x, _ in validation:
        outputs = net(x.to(dtype))
        for name in WORDS & {"gather", "gather_for_metrics"}:
            getattr(accelerator, name)(outputs)
if world > 1:
    dist.barrier()
    dist.destroy_process_group()
