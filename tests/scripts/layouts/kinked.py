"""Many ReLUs and many updates, so that other kernels push some inputs across zero."""

import torch
from model import WORDS, number
from torch import nn

torch.manual_seed(number("seed", 0))
torch.backends.mkldnn.enabled = "other-kernels" not in WORDS
blocks = [layer for width in (3, 48, 48) for layer in (nn.Conv2d(width, 48, 3), nn.ReLU())]
net = nn.Sequential(*blocks, nn.MaxPool2d(3), nn.Flatten(), nn.Linear(48 * 6 * 6, 4))
optimizer = torch.optim.SGD(net.parameters(), 0.01)
for images in torch.utils.data.DataLoader(torch.randn(16 * 100, 3, 24, 24), 16):
    nn.functional.cross_entropy(net(images), images[:, 0, 0, :4].argmax(1)).backward()
    optimizer.step()
    optimizer.zero_grad()
