"""A ReLU network that is wide enough for other kernels and threads to round it otherwise."""

import sys

import torch
from torch import nn

words = dict(word.partition("=")[::2] for word in sys.argv[1:])
torch.set_num_threads(int(words.get("threads", 1)))
torch.manual_seed(int(words.get("seed", 0)))
pictures, labels = torch.randn(1280, 3, 12, 12), torch.randint(10, (1280,))
net = nn.Sequential(
    *(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
    *(nn.Linear(400, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 10)),
)
nn.init.kaiming_normal_(net[5].weight)
rate = float(words.get("rate", 1))
if "adam" in words:
    optimizer = torch.optim.AdamW(net.parameters(), 1e-3 * rate)
else:
    optimizer = torch.optim.SGD(net.parameters(), 0.05 * rate, momentum=0.9)
for x, y in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(pictures, labels), 64, shuffle=True):
    optimizer.zero_grad()
    nn.functional.cross_entropy(net(x), y, label_smoothing=float(words.get("smoothing", 0))).backward()
    optimizer.step()
net.eval()
with torch.no_grad():
    net(pictures[:64])
