"""A bare DistributedDataParallel loop, written from the run contract in docs/workloads.md."""

import contextlib
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from parity.errors import UsageError
from parity.training.plan import DDP_SETTINGS, Plan
from parity.training.progress import Progress, RunPosition
from parity.workloads.interface import Recipe
from parity.workloads.run_contract import (
    AUTOCAST_DTYPES,
    Examples,
    Objective,
    build_model,
    build_schedule,
    epoch_order,
    export_model,
    load_examples,
    on_device,
    seed_everything,
    stepped_by,
)


def _loader(recipe: Recipe, examples: Examples, order: list[int], rank: int) -> DataLoader:
    indices = torch.tensor(order)
    if recipe.ranks > 1:
        missing = -len(order) % (recipe.batch_size * recipe.ranks)
        indices = indices.repeat(missing // len(order) + 2)[: len(order) + missing]
    mine = [batch.tolist() for batch in indices.split(recipe.batch_size)[rank :: recipe.ranks]]
    # With no generator of its own, each iter() would draw from the stream that dropout uses.
    workers, private = recipe.num_workers, torch.Generator()
    return DataLoader(examples, batch_sampler=mine, collate_fn=examples.collate, num_workers=workers, generator=private)


def _from_all_ranks(value: Any) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def train(plan: Plan) -> None:
    if plan.start:
        raise UsageError("the bare loop keeps no checkpoints, and cannot start from one.")
    workload, recipe, rank = plan.workload, plan.recipe, int(os.environ["RANK"])
    device = torch.device("cpu")
    if recipe.accelerator != "cpu":
        torch.get_device_module(recipe.accelerator).set_device(index := int(os.environ["LOCAL_RANK"]))
        device = torch.device(recipe.accelerator, index)
    training, validation = load_examples(workload)
    network = build_model(workload).to(device)
    model: Any = Objective(workload, network)
    if recipe.ranks > 1:
        dist.init_process_group(dist.Backend.default_device_backend_map[device.type])
        model = torch.nn.parallel.DistributedDataParallel(model, **DDP_SETTINGS)
    optimizer = workload.build_optimizer(network)
    schedule = build_schedule(workload, optimizer, plan.schedule_length, 0)
    scaler = torch.amp.GradScaler(device.type, enabled=recipe.precision == "fp16")
    dtype = AUTOCAST_DTYPES.get(recipe.precision)
    autocast = torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)
    progress = Progress(plan, RunPosition())
    seed_everything(recipe.seed + rank)

    while not progress.finished:
        training.epoch = progress.position.epoch
        loader = _loader(recipe, training, epoch_order(recipe, training), rank)
        losses = []
        for number, batch in enumerate(loader, 1):
            closes = number % recipe.accumulate == 0 or number == len(loader)
            with contextlib.nullcontext() if closes or recipe.ranks == 1 else model.no_sync():
                with autocast:
                    loss = model(on_device(batch, device))
                scaler.scale(loss / recipe.accumulate).backward()
            losses.append(loss.detach())
            progress.batch_done()
            if closes:
                if recipe.clip:
                    scaler.unscale_(optimizer)
                    torch.nn.utils.clip_grad_norm_(stepped_by(optimizer), recipe.clip)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                if schedule:
                    schedule.step()
                progress.update_done()
                if progress.finished:
                    break
        progress.add_loss(sum(_from_all_ranks(float(torch.stack(losses).double().sum()))))

        network.eval()
        mine = []
        with torch.no_grad(), autocast:
            for batch in _loader(recipe, validation, list(range(len(validation))), rank):
                scores = workload.scores(network, on_device(batch, device))
                mine.append({name: values.cpu() for name, values in scores.items()})
                progress.alive()
        network.train()
        in_order = [scores for turn in zip(*_from_all_ranks(mine), strict=True) for scores in turn]
        scores = {name: torch.cat([part[name] for part in in_order])[: len(validation)] for name in in_order[0]}
        metrics = workload.metrics(scores) | {"examples": len(next(iter(scores.values())))}
        progress.evaluated(metrics, scores["prediction"].tolist() if "prediction" in scores else None)

    if plan.export and rank == 0:
        export_model(workload, network, Path(plan.out, "model"))
    progress.close()
