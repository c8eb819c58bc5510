"""A denoising autoencoder with random masking, a constant buffer, a running average and an evaluation that samples."""

import copy
import functools
import sys

import torch
from torch import nn

CHANGES = set(sys.argv[1:])
POINTS = torch.randn(48, 32, generator=torch.Generator().manual_seed(0))


class Masked(torch.utils.data.Dataset):
    def __len__(self):
        return len(POINTS)

    def __getitem__(self, index):
        kept = torch.rand(32) > (0.5 if "masks-more" in CHANGES else 0.15)
        return {
            "noisy": POINTS[index] * kept,
            "clean": POINTS[index].abs() if "other-targets" in CHANGES else POINTS[index],
        }


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(32, 8), nn.Linear(8, 32)
        self.register_buffer(
            "mixing", torch.ones(8, 8).triu() if "other-constant" in CHANGES else torch.ones(8, 8).tril()
        )

    def forward(self, noisy):
        code = self.encode(noisy) @ self.mixing
        out = self.decode(code if "lbfgs" in CHANGES else code + torch.randn_like(code))
        return out.tanh() if "squashed" in CHANGES else out


def backward(batch):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(batch["noisy"]), batch["clean"])
    if "autograd-grad" in CHANGES:
        for parameter, gradient in zip(model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True):
            parameter.grad = gradient
    else:
        loss.backward()
    return loss


if "unseeded" not in CHANGES:
    torch.manual_seed(0)
model = Coder()
for number in (1, 2):
    if f"checkpoint-{number}" in CHANGES:
        torch.manual_seed(number)
        model.load_state_dict(Coder().state_dict())
average = copy.deepcopy(model)
optimizer = (
    torch.optim.LBFGS(model.parameters(), 0.1, 3) if "lbfgs" in CHANGES else torch.optim.Adam(model.parameters())
)
for _ in range(2):
    for batch in torch.utils.data.DataLoader(Masked(), 16, shuffle=True):
        optimizer.step(functools.partial(backward, batch))
        for old, new in zip(average.parameters(), model.parameters(), strict=True):
            old.data.lerp_(new.data, 0.5 if "faster-average" in CHANGES else 0.1)
    with torch.no_grad():
        for points in [POINTS] if "no-validation-loader" in CHANGES else torch.utils.data.DataLoader(POINTS, 16):
            model(points + torch.randn_like(points))
torch.save(average.state_dict(), "average.pt")
