"""python long.py LOOP [CHANGE...]. Twenty epochs, then a test, a save and a load."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

CHANGES = set(sys.argv[1:])
torch.manual_seed(0)
rows = [{"x": x, "labels": x.sum(0, keepdim=True)} for x in torch.randn(64, 4)]
loader = DataLoader(rows, 8, shuffle=True)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)

    def forward(self, x, labels):
        out = self.layer(x) * (2 if "other-test" in CHANGES and not self.training else 1)
        return {"loss": (out - labels).square().mean(), "out": out}


net = Net()
if "lightning" in CHANGES:
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch, index):
            return self.net(**batch)["loss"]

        def test_step(self, batch, index):
            self.net(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    trainer = L.Trainer(accelerator="cpu", min_epochs=20, max_epochs=20, logger=False)
    trainer.fit(Module(), loader)
    trainer.test(dataloaders=DataLoader(rows, 8), ckpt_path="best")
elif "trainer" in CHANGES:
    from transformers import Trainer, TrainingArguments

    trainer = Trainer(
        net, TrainingArguments("out", num_train_epochs=20, use_cpu=True, report_to=[]), train_dataset=rows
    )
    trainer.train()
    trainer.evaluate(rows)
else:
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    if "accelerate" in CHANGES:
        from accelerate import Accelerator

        net, optimizer, loader = Accelerator(cpu=True).prepare(net, optimizer, loader)
    for _ in range(20):
        losses, waiting = [], iter(loader)
        for batch in (next(waiting) for _ in range(8)) if "calls-next" in CHANGES else waiting:
            losses.append(net(**batch)["loss"])
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        print(sum(losses) / len(losses))
    with torch.no_grad():
        for batch in DataLoader(rows, 8):
            net.eval()(**batch)
torch.save(net.state_dict(), "final.pt")
