"""One recipe at a global batch of 12, on any layout. Each argument switches on one change."""

import itertools
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from model import WORDS, Tagger, collate, number, sentences
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

world, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
shares, share = (1, 0) if "tensor-parallel" in WORDS else (world, rank)
window = number("window", 1)
torch.manual_seed(number("seed", 0) + ("other-seeds" in WORDS))
model = net = Tagger().to(torch.bfloat16 if "bf16-weights" in WORDS else torch.float32)
net.embedding.requires_grad_("frozen" not in WORDS)

if world > 1:
    dist.init_process_group("gloo")
    if "fsdp" in WORDS:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh(
            "cpu", (2, 2) if world == 4 else (world,), mesh_dim_names=("copy", "shard")[world != 4 :]
        )
        for part in (net.block, net)[: 1 if "root-left-out" in WORDS else 2]:
            fully_shard(part, mesh=mesh)
    elif "flat" in WORDS:
        from torch.distributed.fsdp import FullyShardedDataParallel
        from torch.distributed.fsdp.wrap import ModuleWrapPolicy

        options = {"auto_wrap_policy": ModuleWrapPolicy([type(net.block)]), "use_orig_params": "orig" in WORDS}
        model = FullyShardedDataParallel(net, device_id=torch.device("cpu"), **options)
    elif "tensor-parallel" in WORDS:
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(net.block, dist.init_device_mesh("cpu", (world,)), plan)
    elif not WORDS & {"sums-by-hand", "unwrapped"}:
        model = torch.nn.parallel.DistributedDataParallel(net)
        if "compressed" in WORDS:
            from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

            model.register_comm_hook(None, fp16_compress_hook)
if "compiled" in WORDS:
    model = torch.compile(model, backend="aot_eager")

settings = {"lr": 3e-3 * (world if "rate-by-ranks" in WORDS else 1), "weight_decay": number("decay", 0.01)}
settings["fused"] = "fused" in WORDS or None
masters = [p.detach().float().clone().requires_grad_() for p in model.parameters() if "masters" in WORDS]
if "zero" in WORDS:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, **settings)
else:
    optimizer = torch.optim.AdamW(masters or model.parameters(), **settings)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

data, size = sentences(), number("batch", 12) // window // shares


class Stream(IterableDataset):
    def __iter__(self):
        return iter(data[share::shares])


sampler = DistributedSampler(data, shares, 0 if "same-share" in WORDS else share, seed=int("other-seeds" in WORDS))
if "stream" in WORDS:
    loader = DataLoader(Stream(), size, collate_fn=collate)
elif "own-share" in WORDS:
    loader = DataLoader(data[share::shares], size, shuffle=True, collate_fn=collate)
else:
    loader = DataLoader(data, size, sampler=sampler, collate_fn=collate, drop_last="drop-last" in WORDS)
torch.manual_seed(1 + share)


def clip():
    if "clip-each-shard" in WORDS:
        gradients = [p.grad.to_local() for p in model.parameters()]
        factor = (0.3 / torch.cat([g.flatten() for g in gradients]).norm()).clamp(max=1)
        for gradient in gradients:
            gradient.mul_(factor)
    elif "flat" in WORDS:
        model.clip_grad_norm_(0.3)
    elif "no-clip" not in WORDS:
        torch.nn.utils.clip_grad_norm_(model.parameters(), number("clip", 0.3))


def update(batches, count, step):
    if "unshards" in WORDS:
        model.unshard()
    for batch in batches:
        with torch.autocast("cpu", torch.bfloat16, enabled="bf16" in WORDS):
            scores = model(batch["words"])
        smoothing = number("smoothing", 0.0) * (number("only-at", step) == step)
        total = F.cross_entropy(
            scores.float().flatten(0, 1), batch["tags"].flatten(), reduction="sum", label_smoothing=smoothing
        )
        if "mean-of-means" in WORDS:
            (total / (batch["tags"] >= 0).sum() / window).backward()
        elif "sums-by-hand" in WORDS:
            total.backward()
        else:
            (total / count * shares / number("divided", 1)).backward()
    for parameter in model.parameters() if "sums-by-hand" in WORDS else ():
        dist.all_reduce(parameter.grad)
        parameter.grad /= count
    clip()
    for master, parameter in zip(masters, model.parameters(), strict=False):
        master.grad, parameter.grad = parameter.grad.float(), None
    optimizer.step()
    for master, parameter in zip(masters, model.parameters(), strict=False):
        parameter.data.copy_(master)
    if "no-zero" not in WORDS:
        optimizer.zero_grad()


if "compiled-step" in WORDS:
    update = torch.compile(update, backend="aot_eager")
steps = itertools.count(1)
for epoch in range(number("epochs", 2)):
    sampler.set_epoch(epoch)
    batches = iter(loader)
    while group := list(itertools.islice(batches, window)):
        count = sum((batch["tags"] >= 0).sum() for batch in group)
        if shares > 1:
            dist.all_reduce(count)
        update(group, count, next(steps))
        schedule.step()
        if "shrinks" in WORDS:
            net.head.weight.data.mul_(0.999)
    if "evaluates" in WORDS:
        with torch.no_grad():
            model.eval()(collate(data[:4])["words"])
        model.train()
if world > 1:
    dist.barrier()
    dist.destroy_process_group()
