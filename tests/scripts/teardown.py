"""Frees DDP after its group, while gloo's thread still holds a tensor. Run by itself on two ranks, it deadlocks."""

import copy
import faulthandler
import gc
import sys
import time
import weakref

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
if "copied" in sys.argv:
    model = copy.deepcopy(model)
model(torch.ones(2, 2)).sum().backward()
torch.optim.SGD(model.parameters(), 0.1).step()
group = weakref.ref(model.process_group)
gc.collect()

faulthandler.dump_traceback_later(60, exit=True)
time.sleep(dist.get_rank())
dist.all_reduce(torch.ones(1), async_op=True)
dist.destroy_process_group()
del model
gc.collect()
assert group() is None, "The group outlived DDP."
