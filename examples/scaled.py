"""A tagger for one device or many: `python scaled.py`, or under torchrun, with or without --fsdp."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

GLOBAL_BATCH, PADDING = 16, 0
ranks, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))


def pad(rows: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    words = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PADDING)
    return words, (words % 5).masked_fill(words == PADDING, -100)


torch.manual_seed(0)
sentences = [torch.randint(1, 50, (length,)) for length in torch.randint(3, 30, (320,)).tolist()]
sampler = DistributedSampler(sentences, ranks, rank)
loader = DataLoader(sentences, GLOBAL_BATCH // ranks, sampler=sampler, collate_fn=pad)
model: nn.Module = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 5))
if ranks > 1:
    dist.init_process_group("gloo")
    if "--fsdp" in sys.argv:
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (ranks,)))
    else:
        model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for words, tags in loader:
    count = (tags >= 0).sum().float()
    if ranks > 1 and "--count-all-tokens" in sys.argv:
        dist.all_reduce(count)
        count /= ranks
    loss = F.cross_entropy(model(words).flatten(0, 1), tags.flatten(), reduction="sum") / count
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

if ranks > 1:
    dist.barrier()
    dist.destroy_process_group()
