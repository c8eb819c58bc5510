"""A language model with a loop of many habits. Each word changes one, as users have done by mistake."""

import copy
import functools
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

WORDS = set(sys.argv[1:])
WINDOW, END = 3, 0


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(9, 6).requires_grad_(False), nn.Linear(6, 6), nn.Linear(6, 9)
        self.drop = nn.Dropout(0.2 * ("dropout" in WORDS))
        self.register_buffer("gains", torch.linspace(1, 2, 6), persistent=False)

    def forward(self, words):
        mixed = checkpoint(self.mix, self.embed(words), use_reentrant="reentrant" in WORDS)
        return self.head(self.drop(mixed * self.gains))


def collate(texts):
    words = nn.utils.rnn.pad_sequence(texts, batch_first=True)
    padding = torch.arange(words.shape[1]) >= torch.tensor(list(map(len, texts)))[:, None]
    return {"words": words, "labels": words.masked_fill(words == END if "masks-ends" in WORDS else padding, -100)}


def ramp(step, warm_up):
    return min(1, (step + 1) / warm_up)


torch.manual_seed(0)
stored, net = Net().state_dict(), Net()
net.load_state_dict({"module." * ("prefixed" in WORDS) + name: value for name, value in stored.items()}, strict=False)
net.gains *= "unfilled" not in WORDS
average, model = copy.deepcopy(net), torch.compile(net) if "compiled" in WORDS else net
texts = [torch.tensor([*range(1 + n % 5, 9), END]) for n in range(18)]
loader = DataLoader(texts, 4, collate_fn=collate, drop_last="drops" in WORDS)
optimizer = torch.optim.SGD([*net.mix.parameters(), *net.head.parameters()], 0.5, fused="fused" in WORDS or None)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, functools.partial(ramp, warm_up=4 + ("slower" in WORDS)))
scaler = torch.amp.GradScaler("cpu", init_scale=256, enabled="scaler" in WORDS)


def clip():
    if "no-clip" not in WORDS:
        nn.utils.clip_grad_norm_(net.parameters(), 0.1)


stream = (batch for _ in range(2) for batch in loader)
for size in (WINDOW, 2):
    for _ in range(size):
        batch = next(stream)
        loss = F.cross_entropy(model(batch["words"]).flatten(0, 1), batch["labels"].flatten())
        scaler.scale(loss / (WINDOW if "full-size" in WORDS else size)).backward()
        if "clips-each" in WORDS:
            clip()
    if not WORDS & {"still-scaled", "no-clip"}:
        scaler.unscale_(optimizer)
    clip()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    schedule.step()
    for mean, value in zip(average.parameters(), net.parameters(), strict=True):
        mean.data.lerp_(value.data, 0.2 if "faster-average" in WORDS else 0.1)
with torch.no_grad():
    average.eval()(texts[0][None])
