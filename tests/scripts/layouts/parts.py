"""A mixture-of-experts language model at a global batch of 8, whose ranks each hold or compute a part of it.

The words `data`, `stages`, `sequence` and `experts` each take two ranks. `experts` shares out the data too.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from model import WORDS, number
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

VOCABULARY, LENGTH, WIDTH, EXPERTS = 31, 8, 12, 4
ways = [way for way in ("data", "stages", "sequence", "experts") if way in WORDS]
groups, places = {}, dict.fromkeys(("data", "stages", "sequence", "experts"), 0)
if ways:
    dist.init_process_group("gloo")
    mesh = dist.init_device_mesh("cpu", (2,) * len(ways), mesh_dim_names=tuple(ways))
    groups = {way: mesh.get_group(way) for way in ways}
    places |= {way: mesh.get_local_rank(way) for way in ways}


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, sent, received, group):
        ctx.back = received, sent, group
        out = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(out, rows.contiguous(), received, sent, group)
        return out

    @staticmethod
    def backward(ctx, gradient):
        return Exchange.apply(gradient, *ctx.back), None, None, None


def exchange(rows, sent, received, way):
    return Exchange.apply(rows, sent, received, groups[way]) if way in groups else rows


OWNERS = torch.arange(EXPERTS) % 2 if "interleaved" in WORDS else torch.arange(EXPERTS) // 2
OWNERS *= "experts" in groups
OWN = [expert for expert in range(EXPERTS) if OWNERS[expert] == places["experts"]]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.router = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, EXPERTS, bias=False)
        whole = torch.randn(EXPERTS, WIDTH, WIDTH) / WIDTH**0.5
        self.experts = nn.ParameterList(whole[OWN].unbind()) if "listed" in WORDS else nn.Parameter(whole[OWN])

    def attend(self, x):
        q, kv = self.qkv(x).split([WIDTH, 2 * WIDTH], -1)
        if "sequence" in groups:
            kv = torch.cat(exchange(torch.stack([kv, kv]), [1, 1], [1, 1], "sequence").unbind(), 1)
        start = places["sequence"] * x.shape[1] * ("restarts-positions" not in WORDS)
        visible = torch.arange(LENGTH) <= start + torch.arange(x.shape[1])[:, None]
        return F.scaled_dot_product_attention(q, *kv.chunk(2, -1), visible)

    def forward(self, x):
        x = x + self.attend(x)
        tokens = x.flatten(0, 1)
        shares, chosen = self.router(tokens).softmax(-1).max(-1)
        order = OWNERS[chosen].argsort(stable=True)
        sent = OWNERS[chosen].bincount(minlength=2)
        counts = sent.tolist(), exchange(sent, [1, 1], [1, 1], "experts").tolist()
        rows, which = (exchange(each[order], *counts, "experts") for each in (tokens, chosen))
        curve = "tanh" if "tanh" in WORDS else "none"
        mixed = sum(
            F.gelu(rows @ self.experts[n], approximate=curve) * (which == e)[:, None] for n, e in enumerate(OWN)
        )
        mixed = exchange(mixed, *counts[::-1], "experts")[order.argsort()]
        return x + (mixed * shares[:, None]).view_as(x)


torch.manual_seed(number("seed", 0))
halves = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), Block()), nn.Sequential(Block(), nn.Linear(WIDTH, VOCABULARY))
model = halves[places["stages"]] if "stages" in groups else nn.Sequential(*halves)
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
text = torch.randint(VOCABULARY, (32, LENGTH + 1), generator=torch.Generator().manual_seed(0))
data, shared = TensorDataset(text[:, :-1], text[:, 1:]), [way for way in ("data", "experts") if way in groups]
share = sum(places[way] << n for n, way in enumerate(shared))
loader = DataLoader(
    data, 8 >> len(shared), sampler=DistributedSampler(data, 1 << len(shared), share, seed=number("order", 0))
)


def loss_of(scores, labels):
    return F.cross_entropy(scores.flatten(0, 1), labels.flatten())


def through_stages(tokens, labels):
    other = dist.get_global_rank(groups["stages"], 1 - places["stages"])
    hidden = torch.empty(*tokens.shape, WIDTH)
    if places["stages"]:
        dist.recv(hidden, other)
        loss_of(model(hidden.requires_grad_()), labels).backward()
        dist.send(hidden.grad, other)
    else:
        out = model(tokens)
        dist.send(out.detach(), other)
        dist.recv(hidden, other)
        out.backward(hidden)


if "scheduled" in WORDS:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    stage = PipelineStage(model, places["stages"], 2, torch.device("cpu"), group=groups["stages"])
    schedule = Schedule1F1B(stage, 2, loss_fn=loss_of)

for tokens, labels in loader:
    if "sequence" in groups:
        tokens, labels = (each.chunk(2, 1)[places["sequence"]] for each in (tokens, labels))
    if "scheduled" in WORDS:
        schedule.step(target=labels) if places["stages"] else schedule.step(tokens)
    elif "stages" in groups:
        through_stages(tokens, labels)
    else:
        loss_of(model(tokens), labels).backward()
    for name, parameter in model.named_parameters():
        for way in (way for way in ways if way != "stages"):
            if way not in name:
                dist.all_reduce(parameter.grad, group=groups[way])
            if not (way in name and "experts-not-averaged" in WORDS):
                parameter.grad /= 2
    optimizer.step()
    optimizer.zero_grad()
if "saves" in WORDS and not any(places[way] for way in ("data", "sequence")):
    torch.save(model.state_dict(), f"model-{os.environ.get('RANK', 0)}.pt")
if ways:
    dist.barrier()
    dist.destroy_process_group()
