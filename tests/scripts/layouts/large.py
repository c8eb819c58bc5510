"""ResNet-18 from random weights, or pretrained distilgpt2, at a global batch of 8."""

import itertools
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from model import WORDS, number
from torch.utils.data import DataLoader, DistributedSampler

world, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
window, UPDATES = number("window", 1), 3
torch.manual_seed(number("seed", 0))
torch.set_num_threads(number("threads", 1))
torch.backends.mkldnn.enabled = "other-kernels" not in WORDS
if "resnet" in WORDS:
    sizes = {"hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4, "layer_type": "basic", "num_labels": 10}
    net = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
    net.train("frozen-norms" not in WORDS)
    net.to(memory_format=torch.channels_last if "channels-last" in WORDS else torch.contiguous_format)
    data = list(zip(torch.randn(8 * UPDATES, 3, 64, 64), torch.randint(10, (8 * UPDATES,)), strict=True))
    optimizer = lambda: torch.optim.SGD(net.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)  # noqa: E731
else:
    attention = "eager" if "other-kernels" in WORDS else "sdpa"
    net = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation=attention)
    net.train()
    text = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")(torch.nn.Conv2d.__doc__).input_ids
    starts = torch.randint(len(text) - 13, (8 * UPDATES,)).tolist()
    data = [(torch.tensor(text[start : start + 12]), torch.tensor(text[start + 1 : start + 13])) for start in starts]
    optimizer = lambda: torch.optim.AdamW(net.parameters(), 5e-5, fused="fused" in WORDS or None)  # noqa: E731
if "recompute" in WORDS:
    net.gradient_checkpointing_enable()

model = net
if world > 1:
    dist.init_process_group("gloo")
    if "fsdp" in WORDS:
        from torch.distributed.fsdp import fully_shard

        fully_shard(net, mesh=dist.init_device_mesh("cpu", (world,)))
    else:
        model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = optimizer()
batches = iter(DataLoader(data, 8 // world // window, sampler=DistributedSampler(data, world, rank)))
for update in range(1, UPDATES + 1):
    for inputs, labels in itertools.islice(batches, window):
        with torch.autocast("cpu", torch.bfloat16, enabled="bf16" in WORDS):
            scores = model(inputs).logits
        smoothing = number("smoothing", 0.0) * (update == number("only-at", update))
        (
            F.cross_entropy(scores.float().flatten(0, -2), labels.flatten(), label_smoothing=smoothing) / window
        ).backward()
    optimizer.step()
    optimizer.zero_grad()
if world > 1:
    dist.barrier()
    dist.destroy_process_group()
