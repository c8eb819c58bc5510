"""The same training through Fabric or Accelerate."""

import images
import torch
from images import CHANGES

net = images.network()
optimizer = images.optimizer(net.parameters())
schedule = images.schedule(optimizer)
train, valid = images.loaders()
if "fabric" in CHANGES:
    from lightning.fabric import Fabric

    helper = Fabric(accelerator="cpu")
    model, optimizer = helper.setup(net, optimizer)
    train, valid = helper.setup_dataloaders(train, valid)
else:
    from accelerate import Accelerator

    helper = Accelerator(cpu=True)
    model, optimizer, train, valid = helper.prepare(net, optimizer, train, valid)

for _ in range(images.EPOCHS):
    model.train()
    for pictures, labels in train:
        helper.backward(images.criterion(model(pictures), labels))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    schedule.step()
    model.eval()
    for pictures, _ in valid:
        with torch.no_grad():
            model(pictures)
