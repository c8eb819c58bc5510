"""A loop over batches that are dictionaries. Each argument switches on one change."""

import sys

import torch


class Noise(torch.nn.Dropout):
    def forward(self, x):
        return x


torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(2, 1), Noise())
if "rate-for-each-unit" in sys.argv:
    model[1].p = torch.ones(2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
examples = [{"input ids": torch.ones(2) * (1 + ("doubled" in sys.argv)), "target": torch.ones(1)}] * 4
for batch in torch.utils.data.DataLoader(examples, batch_size=2):
    (model(batch["input ids"]) - batch["target"]).square().mean().backward()
    optimizer.step()
