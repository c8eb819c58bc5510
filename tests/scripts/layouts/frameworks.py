"""A classifier at a global batch of 12, in each framework's own way, on any layout."""

import os

import torch
import torch.nn.functional as F
from model import WORDS, number
from torch import nn
from torch.utils.data import DataLoader

world, window = int(os.environ.get("WORLD_SIZE", 1)), number("window", 1)
size, EPOCHS, CLIP = 12 // world // window, 2, 0.5
torch.manual_seed(0)
data = [{"x": x, "labels": (x[:3].argmax())} for x in torch.randn(48, 6)]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 16), nn.GELU(), nn.Dropout(0.1), nn.Linear(16, 3))

    def forward(self, x, labels):
        logits = self.layers(x.to(self.layers[0].weight.dtype)).float()
        return {"loss": F.cross_entropy(logits, labels) / number("divided", 1), "logits": logits}


def adamw(model):
    groups = [{"params": [p for p in model.parameters() if p.dim() == dim]} for dim in (2, 1)]
    return torch.optim.AdamW(groups, lr=0.01, weight_decay=number("decay", 0.0))


def sharded(model, mesh):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=mesh)


def plain():
    optimizer = adamw(net)
    for _ in range(EPOCHS):
        for batch in loader:
            net(**batch)["loss"].backward()
            nn.utils.clip_grad_norm_(net.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()


def lightning():
    import lightning as L
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def configure_model(self):
            if "fsdp" in WORDS:
                sharded(self.net, self.device_mesh["data_parallel"])

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return adamw(self)

    L.Trainer(
        accelerator="cpu",
        devices=world,
        strategy=ModelParallelStrategy(world, 1) if "fsdp" in WORDS else "auto",
        max_epochs=EPOCHS,
        accumulate_grad_batches=window,
        gradient_clip_val=CLIP,
        barebones=True,
    ).fit(Module(), loader)


def fabric():
    from lightning.fabric import Fabric
    from lightning.fabric.strategies import ModelParallelStrategy

    strategy = ModelParallelStrategy(lambda model, mesh: sharded(model, mesh["data_parallel"]), world, 1)
    fabric = Fabric(accelerator="cpu", strategy=strategy if "fsdp" in WORDS else "auto", devices=world)
    fabric.launch()
    model = fabric.setup(net)
    optimizer, batches = fabric.setup_optimizers(adamw(model)), fabric.setup_dataloaders(loader)
    for _ in range(EPOCHS):
        for count, batch in enumerate(batches, 1):
            with fabric.no_backward_sync(model, enabled=bool(count % window)):
                fabric.backward(model(**batch)["loss"] / window)
            if not count % window:
                nn.utils.clip_grad_norm_(model.parameters(), CLIP)
                optimizer.step()
                optimizer.zero_grad()


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=window)
    if "fsdp" in WORDS:  # Accelerate's own plugin needs a GPU.
        model = sharded(net, torch.distributed.init_device_mesh("cpu", (world,)))
        optimizer, batches = accelerator.prepare(adamw(model), loader)
    else:
        model, optimizer, batches = accelerator.prepare(net, adamw(net), loader)
    for _ in range(EPOCHS):
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), CLIP)
                optimizer.step()
                optimizer.zero_grad()


def trainer():
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "trained",
        use_cpu=True,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=window,
        learning_rate=0.01,
        lr_scheduler_type="constant",
        max_grad_norm=CLIP,
        save_strategy="no",
        report_to=[],
    )
    Trainer(net, arguments, train_dataset=data).train()


def deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Or each start would compile it, for minutes.
    config = {"train_batch_size": 12, "gradient_accumulation_steps": window, "gradient_clipping": CLIP}
    config |= {"zero_optimization": {"stage": number("stage", 0)}, "zero_allow_untested_optimizer": True}
    config["bf16"] = {"enabled": "bf16" in WORDS}
    engine, *_ = deepspeed.initialize(model=net, optimizer=adamw(net), config=config, dist_init_required=True)
    sampler = torch.utils.data.DistributedSampler(data)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for batch in DataLoader(data, size, sampler=sampler):
            engine.backward(engine(**batch)["loss"])
            engine.step()


torch.manual_seed(number("seed", 0))
net, loader = Net(), DataLoader(data, size, shuffle=True)
next(loop for loop in (lightning, fabric, accelerate, trainer, deepspeed, plain) if loop.__name__ in WORDS)()
