"""An Accelerate loop. Each argument switches on one change: see cases.tsv."""

import task
import torch
from accelerate import Accelerator
from task import CHANGES
from torch.utils.data import DataLoader

accelerator = Accelerator(
    cpu="no-process-group" not in CHANGES,
    gradient_accumulation_steps=task.ACCUMULATE,
    step_scheduler_with_optimizer="scheduler-per-process" in CHANGES,
)
network = task.model()
optimizer = torch.optim.AdamW(network.parameters(), task.LR)
train = DataLoader(task.examples(48, 0), task.BATCH, sampler=task.EpochOrder(48), generator=torch.Generator())
valid = DataLoader(task.examples(16, 1), task.BATCH, generator=torch.Generator())
model, optimizer, scheduler, train, valid = accelerator.prepare(
    network, optimizer, task.warmup(optimizer), train, valid
)
if "unwrapped-model" in CHANGES:
    model = network
torch.manual_seed(task.SEED + accelerator.process_index)

for epoch in range(task.EPOCHS):
    model.train()
    train.set_epoch(epoch)
    for batch in train:
        with accelerator.accumulate(model):
            if "zero-before-backward" in CHANGES:
                optimizer.zero_grad()
            accelerator.backward(model(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), task.CLIP)
                if "no-step" not in CHANGES:
                    optimizer.step()
                scheduler.step()
            if "zero-before-backward" not in CHANGES:
                optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        losses = [accelerator.gather(model(**batch).loss) for batch in valid]
    accelerator.print("validation loss", torch.stack(losses).mean().item())
accelerator.end_training()
