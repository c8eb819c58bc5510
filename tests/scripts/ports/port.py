"""A Lightning port of reference.py, exact unless an argument switches on a change: see cases.tsv."""

import lightning as L
import task
import torch
from task import CHANGES
from torch.utils.data import DataLoader


class Port(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = task.model(task.SEED + ("other-init" in CHANGES))
        self.backbone.train("eval-mode" not in CHANGES)
        self.backbone.bert.embeddings.requires_grad_("frozen-embeddings" not in CHANGES)

    def on_train_start(self):
        torch.manual_seed(task.SEED + (0 if "same-seed-on-all-ranks" in CHANGES else self.global_rank))

    def training_step(self, batch, index):
        loss = self.backbone(**batch).loss
        if "logging" in CHANGES:
            self.log("loss", loss, sync_dist=True)
        return loss / task.ACCUMULATE if "loss-divided-twice" in CHANGES else loss

    def validation_step(self, batch, index):
        self.log("validation_loss", self.backbone(**batch).loss, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(
            self.parameters(),
            task.LR,
            weight_decay=0 if "no-weight-decay" in CHANGES else 0.01,
            eps=1e-6 if "adam-eps" in CHANGES else 1e-8,
        )
        interval = "epoch" if "scheduler-per-epoch" in CHANGES else "step"
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": task.warmup(optimizer), "interval": interval}}

    def train_dataloader(self):
        examples = task.examples(48, 0, length=10 if "truncated-inputs" in CHANGES else 12)
        if "default-sampler" in CHANGES:
            return DataLoader(examples, task.BATCH, shuffle=True, generator=torch.Generator())
        order = task.EpochOrder(48, self.global_rank, self.trainer.world_size)
        return DataLoader(examples, task.BATCH, sampler=order, generator=torch.Generator())

    def val_dataloader(self):
        examples = task.examples(16, 2 if "other-validation-set" in CHANGES else 1)
        mine = [i for i in range(16) if i // task.BATCH % self.trainer.world_size == self.global_rank]
        generator = None if "validation-draws-rng" in CHANGES else torch.Generator()
        if "default-sampler" in CHANGES:
            return DataLoader(examples, task.BATCH, generator=generator)
        return DataLoader(examples, task.BATCH, sampler=mine, generator=generator)


L.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=1 if "stops-early" in CHANGES else task.EPOCHS,
    accumulate_grad_batches=1 if "no-accumulation" in CHANGES else task.ACCUMULATE,
    gradient_clip_val=None if "no-clipping" in CHANGES else task.CLIP,
    precision="bf16-mixed" if "bf16" in CHANGES else "32-true",
    use_distributed_sampler="default-sampler" in CHANGES,
    num_sanity_val_steps=2 if "sanity-check" in CHANGES else 0,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
).fit(Port())
