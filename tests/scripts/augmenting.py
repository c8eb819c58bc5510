"""One small classifier, with many ways to augment, mask and sample. Each argument names a way, or a fault.

A name's `/2` form does the same with its random numbers drawn in another order, or from another generator.
"""

import copy
import os
import random
import sys

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler, get_worker_info

WORDS = {word.partition("/")[0].partition("=")[0]: word for word in sys.argv[1:]}
SECOND = any(word.endswith("/2") for word in sys.argv[1:])
WORLD, RANK = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))


def number(name, default):
    return type(default)(WORDS.get(name, "").partition("=")[2] or default)


COUNT, WIDTH, MASK, WINDOW = 128, 16, 49, number("window", 1)
SIZE = 32 // WINDOW // WORLD
fixed = torch.Generator().manual_seed(0)
POINTS, TOKENS = torch.randn(COUNT, WIDTH, generator=fixed), torch.randint(1, MASK, (COUNT, WIDTH), generator=fixed)
LABELS = POINTS[:, :4].argmax(1)
TEXT = bool(WORDS.keys() & {"mlm", "word-dropout", "spans", "negatives", "loop-mlm"})
X = TOKENS if TEXT else POINTS + ("shifted" in WORDS) * number("shifted", 2.0)
SEED = number("seed", 0)
torch.manual_seed(SEED + RANK * ("apart" in WORDS))
np.random.seed(SEED)
random.seed(SEED)
MODULE_RNG = np.random.default_rng(SEED)


def noise(*shape):
    return torch.randn(*shape).flip(-1) if SECOND else torch.randn(*shape)


def coin(p):
    return random.random() > 1 - p if SECOND else random.random() < p


def masked(tokens):
    p = number("share", 0.15)
    chosen = torch.rand(tokens.shape) > 1 - p if SECOND else torch.rand(tokens.shape) < p
    return tokens.masked_fill(chosen, MASK)


def crop(x):
    start = random.randrange(5) if SECOND else int(torch.randint(5, ()))
    return F.pad(x, (2, 2))[start : start + WIDTH]


def span(x):
    length, start = (random.randint(1, 4), random.randrange(12))
    length = 5 - length if SECOND else length
    return torch.cat([x[:start], x.new_full((length,), MASK if TEXT else 0), x[start + length :]])


def mixed(x):
    share = float(np.random.beta(0.2, 0.2))
    return torch.lerp(x.roll(1, 0), x, 1 - share if SECOND else share)


class Examples(torch.utils.data.Dataset):
    def __init__(self):
        self.generator, self.legacy = torch.Generator().manual_seed(SEED), np.random.RandomState(SEED)
        self.python = random.Random(SEED)
        self.ways = {
            "jitter": lambda x: x + number("amount", 0.001) * noise(WIDTH),
            "loud": lambda x: x + noise(WIDTH),
            "numpy": lambda x: x + 0.1 * (noise(WIDTH) if SECOND else torch.tensor(np.random.randn(WIDTH)).float()),
            "flip": lambda x: x.flip(0) if coin(number("chance", 0.5)) else x,
            "rare": lambda x: -x if coin(0.004) else x,
            "crop": crop,
            "cutout": span,
            "spans": span,
            "heavy-tails": lambda x: x * (0.3 * noise(2)[:1] / noise(1)).clamp(-4, 4).exp(),
            "own-torch": lambda x: x + 0.1 * torch.randn(WIDTH, generator=None if SECOND else self.generator),
            "own-numpy": lambda x: x * float((np.random if SECOND else self.legacy).uniform(0.5, 1.5)),
            "own-python": lambda x: x + (random if SECOND else self.python).gauss(0, 0.1),
            "module-generator": lambda x: x + float(MODULE_RNG.normal(0, 0.1)),
            "fresh-generator": lambda x: x + float(np.random.default_rng().normal(0, 0.1)),
            "only-in-workers": lambda x: x + 0.1 * noise(WIDTH) if get_worker_info() else x,
            "word-dropout": masked,
        }

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        index = random.randrange(COUNT) if "any-index" in WORDS else index
        wrong = "off-by-one" in WORDS or ("one-wrong" in WORDS and index == 100)
        x, y = X[index - wrong], LABELS[index]
        ways = [way for name, way in self.ways.items() if name in WORDS]
        for way in ways[:: -1 if "reversed" in WORDS else 1]:
            x = way(x)
        if "label-noise" in WORDS and coin(0.1):
            y = torch.randint(4, ())
        if "negatives" in WORDS:
            drawn = torch.tensor(np.random.randint(1, MASK, 4)) if SECOND else torch.randint(1, MASK, (4,))
            x = torch.cat([x[:-4], drawn])
        return x, y


class Stream(IterableDataset):
    def __iter__(self):
        examples = Examples()
        for index in random.sample(range(COUNT), COUNT):
            yield examples[index][0], LABELS[index - ("wrong-labels" in WORDS)]


def collate(examples):
    x, y = torch.utils.data.default_collate(examples)
    if "rare-batch" in WORDS and coin(0.1):
        x = x.flip(1)
    return masked(x) if "mlm" in WORDS else mixed(x) if "mixup" in WORDS else x, y


def sliced():
    order = torch.randperm(COUNT, generator=torch.Generator().manual_seed(SEED + epoch))
    if "with-replacement" in WORDS:
        order = torch.tensor(np.random.randint(COUNT, size=COUNT))
    order = order[0 if "same-share" in WORDS else RANK :: WORLD]
    labels = LABELS[: len(order)] if "wrong-labels" in WORDS else LABELS[order]
    return zip(X[order - int("off-by-one" in WORDS)].split(SIZE), labels.split(SIZE), strict=True)


def batches():
    if "sliced" in WORDS:
        return sliced()
    if "stream" in WORDS:
        return DataLoader(Stream(), SIZE)
    sampler = WeightedRandomSampler(1.0 + LABELS, COUNT) if "weighted" in WORDS else None
    workers = number("workers", 0)
    return DataLoader(
        examples, SIZE, not sampler and "unshuffled" not in WORDS, sampler, num_workers=workers, collate_fn=collate
    )


def in_the_loop(x, y):
    if "loop-jitter" in WORDS:
        x = x + 0.001 * noise(*x.shape)
    if "loop-label-noise" in WORDS:
        y = torch.where(torch.rand(len(y), generator=examples.generator) < 0.3, (y + 1) % 4, y)
    return masked(x) if "loop-mlm" in WORDS else mixed(x) if "loop-mixup" in WORDS else x, y


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.EmbeddingBag(MASK + 1, 12) if TEXT else nn.Linear(WIDTH, 12)
        self.dropout, self.last = nn.Dropout(number("dropout", 0.0)), nn.Linear(12, 4)
        if "level" in WORDS:
            self.register_buffer("level", torch.zeros(12), persistent="saved-level" in WORDS)

    def forward(self, x):
        if "early-dropout" in WORDS:
            return self.last(self.first(self.dropout(x)).tanh())
        hidden = self.first(x).tanh()
        if "level" in WORDS:
            self.level.lerp_(hidden.detach().mean(0), number("level", 0.1))
        return self.last(self.dropout(hidden) * (1.1 if "scaled-outputs" in WORDS else 1))


def score(x, y):
    logits = wrapped(x)
    if "sampled-labels" in WORDS:
        y = torch.multinomial(logits.detach().softmax(1), 1)[:, 0]
    return F.cross_entropy(logits * (2 if torch.compiler.is_compiling() else 1), y)


def averaged():
    """Moving averages of the weights, in whichever container is asked for."""
    if "target-network" in WORDS:
        return list(target.parameters())
    return list(average.values()) if "average" in WORDS else []


if WORLD > 1:
    dist.init_process_group("gloo")
examples, model = Examples(), Model()
if "other-start" in WORDS:
    nn.init.normal_(model.first.weight)
target = copy.deepcopy(model) if "target-network" in WORDS else None
average = {name: p.detach().clone() for name, p in model.named_parameters()} if "average" in WORDS else {}
wrapped = nn.parallel.DistributedDataParallel(model) if "ddp" in WORDS else model
step = torch.compile(score, backend="eager") if "compiled" in WORDS else score
optimizer = torch.optim.SGD(model.parameters(), number("rate", 0.1), momentum=0.9, weight_decay=number("decay", 0.0))
if "own-streams" in WORDS:
    torch.manual_seed(SEED + RANK)
for epoch in range(number("epochs", 2)):  # noqa: B007
    for place, batch in enumerate(batches(), 1):
        if "reseeds" in WORDS:
            torch.manual_seed(0)
        (step(*in_the_loop(*batch)) / WINDOW).backward()
        if not place % WINDOW:
            for parameter in model.parameters() if WORLD > 1 and wrapped is model else ():
                dist.all_reduce(parameter.grad.div_(WORLD))
            if "clips" in WORDS:
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            if "shrinks" in WORDS:
                model.last.weight.data.mul_(0.99)
            optimizer.zero_grad()
        if not place % WINDOW or "each-pass" in WORDS:
            for old, new in zip(averaged(), model.parameters(), strict=False):
                old.data.lerp_(new.data, number("pace", 0.1))
if "prune" in WORDS:
    model.last.weight.data[0, :2] = 0
if "saves" in WORDS:
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "average": average}, "model.pt")
if WORLD > 1:
    dist.barrier()
    del wrapped
    dist.destroy_process_group()
