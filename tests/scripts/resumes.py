"""Twelve updates in epochs of four, saved after the sixth into FOLDER. With `resume` it goes on from there.

usage: resumes.py FRAMEWORK FOLDER [WORD...]. Other words each forget or mend one thing.
"""

import copy
import os
import random
import sys
from itertools import islice

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FRAMEWORK, FOLDER, WORDS = sys.argv[1], sys.argv[2], set(sys.argv[3:])
RESUMES, SAVED, LAST = "resume" in WORDS, 8 if "at-an-epoch" in WORDS else 6, 12
world, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
os.makedirs(FOLDER, exist_ok=True)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        norm = nn.BatchNorm1d(8) if "norm" in WORDS else nn.Identity()
        self.layers = nn.Sequential(nn.Linear(4, 8), norm, nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 2))

    def forward(self, x, labels):
        return {"loss": F.cross_entropy(self.layers(x), labels)}


def stepping(model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    if "plateaus" in WORDS:  # The rate first moves after the run's end.
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 30)
    if "decays" in WORDS:  # Each rate follows from the last, so the step does not matter.
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda update: 1 - update / 16)


torch.manual_seed(0)
random.seed(0)
data, net = TensorDataset(torch.randn(32, 4), torch.randint(2, (32,))), Net()
size = 8 // world


def by_hand():
    model = net
    if world > 1:
        dist.init_process_group("gloo")
        if "sharded" in WORDS:
            from torch.distributed.fsdp import fully_shard

            fully_shard(net)
        else:
            model = nn.parallel.DistributedDataParallel(net)
    sampler = DistributedSampler(data, world, rank)
    loader = DataLoader(data, size, sampler=sampler, generator=torch.Generator())
    optimizer, schedule = stepping(net)
    scaler = torch.amp.GradScaler("cpu", 256, growth_interval=2, enabled="scaled" in WORDS)
    parts = {"model": net, "optimizer": optimizer, "schedule": schedule, "scaler": scaler}
    if "averaged" in WORDS:
        parts["average"] = copy.deepcopy(net).requires_grad_(False).eval()
    path, done = f"{FOLDER}/state-{rank if 'sharded' in WORDS else 0}.pt", 0

    def save():
        states = gathered(torch.get_rng_state())
        if not rank or "sharded" in WORDS:
            torch.save({name: part.state_dict() for name, part in parts.items()} | {"rng": states}, path)

    torch.manual_seed(1 + rank)
    if RESUMES:
        state = torch.load(path)
        if "halved" in WORDS:
            state["model"] = {name: value.half() for name, value in state["model"].items()}
        if "no-buffers" in WORDS:
            state["model"] = {name: state["model"][name] for name, _ in net.named_parameters()}
        for name, part in parts.items():
            if f"no-{name}" not in WORDS:
                part.load_state_dict(state[name], **{"strict": False} if name == "model" else {})
        if "no-rng" not in WORDS:
            torch.set_rng_state(state["rng"][0 if "one-rng" in WORDS else rank % len(state["rng"])])
        done = SAVED
    first, skipped = divmod(done, len(loader))
    skipped = 0 if "no-place" in WORDS else skipped + ("one-more" in WORDS)
    for epoch in range(first, 4):
        sampler.set_epoch(epoch - first * ("no-epoch" in WORDS))
        for x, labels in islice(loader, skipped * (epoch == first), None):
            if done == LAST:
                break
            scale = random.uniform(0.9, 1.1) if "jitters" in WORDS else 1
            scaler.scale(model(x * scale, labels)["loss"]).backward()
            if "mid-window" in WORDS:
                if done == SAVED and not RESUMES:
                    save()
                scaler.scale(model(-x, labels)["loss"]).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            schedule.step()
            for mean, value in (
                zip(parts["average"].parameters(), net.parameters(), strict=True) if "averaged" in WORDS else ()
            ):
                mean.lerp_(value.detach(), 0.1)
            done += 1
            if done == SAVED and not RESUMES and "mid-window" not in WORDS:
                save()
    if "averaged" in WORDS:
        with torch.no_grad():
            parts["average"](*data.tensors)
    return model


def gathered(value):
    values = [value] * world
    if world > 1:
        dist.all_gather_object(values, value)
    return values


def with_accelerate():
    from accelerate import Accelerator, DataLoaderConfiguration

    seedable = DataLoaderConfiguration(use_seedable_sampler="seedable" in WORDS)
    accelerator = Accelerator(cpu=True, step_scheduler_with_optimizer=False, dataloader_config=seedable)
    loader = DataLoader(data, size, shuffle=True, generator=torch.Generator().manual_seed(0))
    model, optimizer, schedule, loader = accelerator.prepare(net, *stepping(net), loader)
    done = SAVED * RESUMES
    if RESUMES:
        accelerator.load_state(FOLDER)
    first, skipped = divmod(done, len(loader))
    for epoch in range(first, 4):
        batches = (
            accelerator.skip_first_batches(loader, skipped)
            if skipped and epoch == first and "skips" in WORDS
            else loader
        )
        if "sets-epoch" in WORDS:
            batches.set_epoch(epoch)
        for batch in batches:
            if done == LAST:
                break
            accelerator.backward(model(*batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            done += 1
            if done == SAVED and not RESUMES:
                accelerator.save_state(FOLDER)
    return model


def with_lightning():
    import lightning

    class KeepsItsPlace(DataLoader):
        done = 0

        def __iter__(self):
            for batch in islice(super().__iter__(), self.done, None):
                self.done += 1
                yield batch
            self.done = 0

        def state_dict(self):
            return {"done": self.done % len(self)}

        def load_state_dict(self, state):
            self.done = state["done"]

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.states = net, None

        def train_dataloader(self):
            sampler = DistributedSampler(data, world, rank)
            sampler.set_epoch(self.trainer.current_epoch * ("sets-epoch" in WORDS))
            kind = KeepsItsPlace if "stateful" in WORDS else DataLoader
            return kind(data, size, sampler=sampler, generator=torch.Generator())

        def training_step(self, batch):
            return self.net(*batch)["loss"]

        def configure_optimizers(self):
            optimizer, schedule = stepping(self)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

        def on_save_checkpoint(self, checkpoint):
            if "keeps-rng" in WORDS:
                checkpoint["rng"] = gathered(torch.get_rng_state())

        def on_load_checkpoint(self, checkpoint):
            self.states = checkpoint.get("rng")

        def on_train_batch_start(self, *_):
            if self.states:
                torch.set_rng_state(self.states[rank])
                self.states = None

    every = {"every_n_epochs": 2} if "at-an-epoch" in WORDS else {"every_n_train_steps": SAVED}
    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        FOLDER, "{step}", save_top_k=-1, enable_version_counter=False, **every
    )
    length = {"max_epochs": 3} if "by-epochs" in WORDS else {"max_steps": LAST}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=world, logger=False, enable_progress_bar=False, callbacks=saving, **length
    )
    trainer.fit(Module(), ckpt_path=f"{FOLDER}/step={SAVED}.ckpt" if RESUMES else None)
    return trainer


def with_trainer():
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        FOLDER,
        per_device_train_batch_size=size,
        max_steps=LAST,
        learning_rate=0.02,
        save_steps=SAVED,
        use_cpu=True,
        report_to=[],
        ignore_data_skip="no-place" in WORDS,
        save_only_model="only-model" in WORDS,
    )
    trainer = Trainer(net, arguments, train_dataset=[{"x": x, "labels": labels} for x, labels in data])
    trainer.train(f"{FOLDER}/checkpoint-{SAVED}" if RESUMES else None)
    return trainer


loops = {"torch": by_hand, "accelerate": with_accelerate, "lightning": with_lightning, "trainer": with_trainer}
kept = loops[FRAMEWORK]()
if world > 1:
    dist.barrier()
    dist.destroy_process_group()
