"""An attention model that learns from labels, a teacher and a score. Each word makes a mistake from a bug report."""

import copy
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WORDS = set(sys.argv[1:])
LENGTH, WIDTH, CLASSES = 5, 8, 4


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Linear(3, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm = nn.BatchNorm1d(LENGTH, momentum=0.9 if "momentum" in WORDS else 0.1)
        blocks = [nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)]
        self.blocks = blocks if "plain-list" in WORDS else nn.ModuleList(blocks)
        self.score, self.head = nn.Linear(WIDTH, 1), nn.Linear(WIDTH, CLASSES)

    def attend(self, x):
        seen = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()
        heads = x.view(len(x), LENGTH, 2, -1).transpose(1, 2)
        if "view" in WORDS:
            heads = x.view(len(x), 2, LENGTH, -1)
        scores = heads @ heads.transpose(2, 3)
        if "mask-late" in WORDS:
            weights = scores.softmax(-1).masked_fill(~seen, 0)
        else:
            weights = scores.masked_fill(~seen, -1e9).softmax(-1)
        heads = weights @ heads
        heads = F.scaled_dot_product_attention(heads, heads, heads, ~seen if "inverted-mask" in WORDS else seen)
        return heads.transpose(1, 2).reshape(x.shape)

    def forward(self, pixels):
        x = self.norm(self.embed(pixels))
        x = x + self.mix(self.attend(x))
        for block in self.blocks:
            x = torch.tanh(block(x))
        x = F.dropout(x, 0.1, "always-drops" in WORDS or self.training)
        pooled = x.mean(1)
        if "halves" in WORDS:
            first, second = pooled.chunk(2, 1)
            gate = second if "other-half" in WORDS else first
            pooled = pooled * gate.sigmoid().repeat(1, 2)
        if "detach" in WORDS:
            pooled = pooled.detach()
        if "reversal" in WORDS:
            pooled = Reversal.apply(pooled)
        return self.head(x), self.score(pooled)


def loss_of(pixels, labels, scores):
    logits, predicted = net(pixels)
    with torch.no_grad():
        wanted = (pixels @ teacher).softmax(-1)
    student = logits.softmax(-1) if "probabilities" in WORDS else logits.log_softmax(-1)
    distilled = F.kl_div(student, wanted, reduction="mean" if "mean" in WORDS else "batchmean")
    scored = F.mse_loss(predicted if "broadcast" in WORDS else predicted.squeeze(1), scores)
    if "softmax" in WORDS:
        logits = logits.softmax(-1)
    if "shifts-twice" in WORDS:
        logits, labels = logits[:, :-1], labels[:, 1:]
    loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=smoothing)
    return loss + distilled + scored


torch.manual_seed(0)
smoothing = 0.1 * ("smoothing" in WORDS)
pixels, teacher = torch.randint(256, (24, LENGTH, 3)) / 255, torch.randn(3, CLASSES)
data = TensorDataset(
    pixels / (255 if "scaled-twice" in WORDS else 1), torch.randint(CLASSES, (24, LENGTH)), torch.rand(24)
)
if "draws-first" in WORDS:
    torch.rand(3)
stored, net = Net().state_dict(), Net()
if "draws-a-bias" in WORDS:
    (nn.init.normal_ if "at-random" in WORDS else nn.init.zeros_)(net.head.bias)
    nn.init.normal_(net.embed.weight)
if "loads" in WORDS:
    net.load_state_dict(stored)
if "initialises" in WORDS:
    nn.init.xavier_uniform_(net.mix.weight)
average = copy.deepcopy(net).requires_grad_(False)
loader = DataLoader(data, 8, shuffle=True, generator=torch.Generator().manual_seed(int("other-seed" in WORDS)))
optimizer = torch.optim.AdamW(net.parameters(), 0.01, weight_decay=0.1 if "decays" in WORDS else 0.01)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5 if "steeper" in WORDS else 0.9)
if "linear" in WORDS:
    total = 8 if "longer" in WORDS else 4
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total)

if "lightning" in WORDS:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            loss = loss_of(*batch)
            if "clips-in-the-step" in WORDS:
                nn.utils.clip_grad_norm_(self.parameters(), 0.5)
            return loss

        def configure_optimizers(self):
            return optimizer

    limit = None if "clips-in-the-step" in WORDS else 0.5
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, gradient_clip_val=limit, barebones=True)
    trainer.fit(Module(), loader)
    sys.exit()

for epoch in range(2):
    if "schedules-first" in WORDS:
        schedule.step()
    for batch in loader:
        if "keeps" not in WORDS:
            optimizer.zero_grad()
        loss_of(*batch).backward()
        if "clears-late" in WORDS:
            optimizer.zero_grad()
        if "clips-late" not in WORDS:
            nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        optimizer.step()
        if "clips-late" in WORDS:
            nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        if "clamps" in WORDS:
            net.mix.weight.data.clamp_(-0.1, 0.1)
        if "logs-a-sample" in WORDS:
            torch.randint(24, (2,))
        for mean, value in zip(average.parameters(), net.parameters(), strict=True):
            mean.lerp_(value.detach(), 0.9 if "swapped-decay" in WORDS else 0.1)
    if "schedules-first" not in WORDS:
        schedule.step(*[epoch] * ("gives-the-epoch" in WORDS))
with torch.no_grad():
    average.eval()
    for batch in DataLoader(data, 12 if "evaluates-more" not in WORDS else 24, generator=torch.Generator()):
        average(batch[0])
