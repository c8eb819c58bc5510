"""A recurrent network on packed sequences, whose batches have no row for each example."""

import sys

import numpy
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

CHANGES = set(sys.argv[1:])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.cell, self.out = nn.Embedding(30, 8), nn.GRU(8, 8), nn.Linear(8, 3)

    def forward(self, packed):
        state = self.cell(packed._replace(data=self.words(packed.data)))[1][-1]
        return self.out(state * (numpy.random.uniform(0.9, 1.1) if self.training else 1))


def collate(examples):
    labels = torch.tensor([(label + ("other-labels" in CHANGES)) % 3 for _, label in examples])
    return pack_sequence([words for words, _ in examples], enforce_sorted=False), labels


torch.manual_seed(0)
numpy.random.seed("numpy-seed" in CHANGES)
data = [(torch.randint(30, (3 + number % 5,)), number % 3) for number in range(52)]
half = range(26, 52) if "other-half" in CHANGES else range(26)
loader = torch.utils.data.DataLoader(data, 8, sampler=half, collate_fn=collate, drop_last="drop-last" in CHANGES)
net = Net()
optimizer = torch.optim.SGD(net.parameters(), 0.1)
for _ in range(2):
    net.train()
    for packed, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy((net.forward if "forward" in CHANGES else net)(packed), labels).backward()
        optimizer.step()
    net.eval()
    with torch.inference_mode():
        for packed, _ in loader:
            net(packed)
