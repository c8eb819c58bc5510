"""A deep ReLU network that trains for 100 updates, then evaluates, saves and reports. Changes start at update `at`."""

import json
import os
import sys

import torch
from torch import nn

words = dict(word.partition("=")[::2] for word in sys.argv[1:])
torch.set_num_threads(int(words.get("threads", 1)))
torch.manual_seed(int(words.get("seed", 0)))
updates, at = int(words.get("updates", 100)), int(words.get("at", 80))
pictures, labels = torch.randn(320, 3, 8, 8), torch.randint(10, (320,))
pictures = pictures * (1 + float(words.get("rounded", 0)) * torch.arange(8).cos())  # As another CPU may leave them.
layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 128), nn.ReLU()]
layers += [layer for _ in range(6) for layer in (nn.Linear(128, 128), nn.LayerNorm(128), nn.ReLU())]
dtype = torch.bfloat16 if "bf16" in words else torch.float32
net, pictures = nn.Sequential(*layers, nn.Dropout(0.1), nn.Linear(128, 10)).to(dtype), pictures.to(dtype)
changes = {}
net[5].register_forward_hook(lambda _, __, x: x.bfloat16().to(x.dtype) if "inner-cast" in changes else x)
if "adam" in words:
    optimizer = torch.optim.AdamW(net.parameters(), 1e-3)
else:
    optimizer = torch.optim.SGD(net.parameters(), 0.01, momentum=0.9)

loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(pictures, labels), 32, shuffle=True)
batches = (batch for _ in range(updates) for batch in loader)
for update, (x, y) in zip(range(1, updates + 1), batches, strict=False):
    changes = words if update >= at else {}
    if "only-float32" in changes:
        assert x.element_size() == 4, "this kernel takes only float32"
    optimizer.zero_grad()
    with torch.autocast("cpu", enabled="autocast" in changes):
        logits = net(x) * float(changes.get("logits", 1))
    nn.functional.cross_entropy(logits, y, label_smoothing=float(changes.get("smoothing", 0))).backward()
    if "gradient" in changes:
        for parameter in net.parameters():
            parameter.grad += float(changes["gradient"]) * parameter.grad.flip(0)
    optimizer.step()

net.eval()
changes = words
held_out = torch.utils.data.TensorDataset(pictures[:64], labels[:64].roll(int("other-labels" in words)))
with torch.no_grad(), torch.autocast("cpu", enabled="evaluates-in-bf16" in words):
    scale = float(words.get("evaluation", 1))
    losses = [nn.functional.cross_entropy(net(x * scale), y) for x, y in torch.utils.data.DataLoader(held_out, 32)]
weights = {name: each.half() if "saves-half" in words else each for name, each in net.named_parameters()}
weights["0.weight"] = weights["0.weight"] * float(words.get("saved", 1))
torch.save({"model": weights, "optimizer": optimizer.state_dict()}, "last.pt")
if "PARITY_METRICS" in os.environ:
    with open(os.environ["PARITY_METRICS"], "a") as file:
        print(json.dumps({"loss": float(sum(losses))}), file=file)
