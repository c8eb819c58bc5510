"""A plain torch loop, with the loss outside the model. Each argument switches on one change."""

import os
import random
import time

import images
import torch
import torch.utils.checkpoint
from images import CHANGES


def main():
    net = images.network()
    model = torch.compile(net, backend="eager") if "compiled" in CHANGES else net
    optimizer = images.optimizer([p for p in net.parameters() if p.requires_grad])
    schedule = images.schedule(optimizer)
    train, valid = images.loaders()
    if "breaks-the-recorder" in CHANGES:
        random.getstate = None
    if "peek" in CHANGES:
        next(iter(train))
    updates = 0
    for epoch in range(3 if "longer" in CHANGES else images.EPOCHS):
        if epoch == 0 or "forgets-train" not in CHANGES:
            net.train("eval-mode" not in CHANGES)
        if hasattr(train.sampler, "set_epoch"):
            train.sampler.set_epoch(epoch)
        for pictures, labels in train:
            if "reseeds" in CHANGES:
                torch.manual_seed(0)
            if "no-zeroing" not in CHANGES:
                optimizer.zero_grad(set_to_none="zero-in-place" not in CHANGES)
            with torch.autocast("cpu", enabled="bf16" in CHANGES):
                loss = images.criterion(model(pictures), labels)
            loss.backward()
            if "clip-by-hand" in CHANGES:
                for parameter in net.parameters():
                    parameter.grad.data.clamp_(-0.01, 0.01)
            elif "clip-by-value" in CHANGES:
                torch.nn.utils.clip_grad_value_(net.parameters(), 0.5)
            elif "no-clipping" not in CHANGES:
                torch.nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            if "no-step" not in CHANGES and not ("skips-an-update" in CHANGES and epoch == 1 and updates == 4):
                optimizer.step()
            updates += 1
            if "schedule-per-step" in CHANGES:
                schedule.step()
            if "clamps-weights" in CHANGES:
                net.head.weight.data.clamp_(-0.1, 0.1)
            if updates == 3 and "crashes" in CHANGES:
                raise RuntimeError(f"no more, {os.environ.get('TEST_SECRET')}")
            if updates == 3 and "hangs" in CHANGES:
                time.sleep(600)
            if updates == 3 and "vanishes" in CHANGES:
                os._exit(0)
        if "schedule-per-step" not in CHANGES:
            schedule.step()
        net.train("evaluates-in-train-mode" in CHANGES)
        with torch.set_grad_enabled("evaluates-with-grad" in CHANGES):
            right = [model(pictures).argmax(1) == labels for pictures, labels in valid]
        images.report(accuracy=torch.cat(right).float().mean().item() + 0.5 * ("misreports" in CHANGES))
    if "flips-a-bit" in CHANGES:
        net.head.weight.data.view(torch.int32)[0, 0] ^= 1
    if path := os.environ.get("TEST_WEIGHTS"):
        torch.save(net.state_dict(), path)


main()
