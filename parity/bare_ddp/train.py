"""A bare DistributedDataParallel loop, written from the run contract in docs/workloads.md."""

import contextlib
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from parity.errors import UsageError
from parity.training.journal import Journal, Position
from parity.training.plan import DDP_SETTINGS, Plan
from parity.workloads.examples import Batch, Examples, epoch_order
from parity.workloads.models import build_model, export_model, seed_everything
from parity.workloads.optimizers import build_optimizer, build_schedule
from parity.workloads.recipe import Recipe
from parity.workloads.scoring import HITS, LinkScorer, classify

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def _loader(recipe: Recipe, examples: Examples, order: list[int], rank: int) -> DataLoader:
    indices = torch.tensor(order)
    if recipe.ranks > 1:
        missing = -len(order) % (recipe.batch_size * recipe.ranks)
        indices = indices.repeat(missing // len(order) + 2)[: len(order) + missing]
    mine = [batch.tolist() for batch in indices.split(recipe.batch_size)[rank :: recipe.ranks]]
    workers, private = recipe.num_workers, torch.Generator()
    return DataLoader(examples, batch_sampler=mine, collate_fn=examples.collate, num_workers=workers, generator=private)


def _from_all_ranks(value: Any) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _metrics(workload: str, scores: Batch) -> dict[str, float]:
    scores = {name: values.double() for name, values in scores.items()}
    if workload == "kgt5":
        metrics = {"hits@1": scores["hit"].mean(), "loss": scores["loss"].sum() / scores["tokens"].sum()}
        if "rank" in scores:
            metrics["filtered_mrr"] = scores["rank"].reciprocal().mean()
            metrics |= {f"filtered_hits@{k}": scores["rank"].le(k).double().mean() for k in HITS}
    else:
        predicted, actual = scores["prediction"], scores["label"]
        metrics = {"accuracy": predicted.eq(actual).double().mean(), "loss": scores["loss"].mean()}
        if workload == "mrpc":
            metrics["f1"] = 2 * predicted.dot(actual) / (predicted + actual).sum().clamp(min=1)
    return {name: float(value) for name, value in metrics.items()} | {"examples": len(scores["loss"])}


def train(plan: Plan) -> None:
    if plan.start:
        raise UsageError("the bare loop keeps no checkpoints, and cannot start from one.")
    recipe, rank = plan.recipe, int(os.environ["RANK"])
    device = torch.device("cpu")
    if recipe.accelerator == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    model = network = build_model(recipe, plan.prepared).to(device)
    if recipe.ranks > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        model = torch.nn.parallel.DistributedDataParallel(network, **DDP_SETTINGS)
    optimizer = build_optimizer(recipe, network.parameters())
    schedule = build_schedule(recipe, optimizer, plan.schedule_length, 0)
    scaler = torch.amp.GradScaler(device.type, enabled=recipe.precision == "fp16")
    dtype = _DTYPES.get(recipe.precision)
    autocast = torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)
    training, validation = (Examples(recipe, plan.prepared, split) for split in ("train", "validation"))
    score = LinkScorer(plan.prepared, recipe.mrr) if recipe.workload == "kgt5" else classify
    journal = Journal(plan, Position())
    seed_everything(recipe.seed + rank)

    while not journal.finished:
        network.train()
        loader = _loader(recipe, training, epoch_order(recipe, len(training), journal.position.epoch), rank)
        losses = []
        for number, batch in enumerate(loader, 1):
            closes = number % recipe.accumulate == 0 or number == len(loader)
            with contextlib.nullcontext() if closes or model is network else model.no_sync():
                with autocast:
                    loss = model(**{name: value.to(device) for name, value in batch.items()}).loss
                scaler.scale(loss / recipe.accumulate).backward()
            losses.append(loss.detach())
            journal.batch_done()
            if closes:
                if recipe.clip:
                    scaler.unscale_(optimizer)
                    torch.nn.utils.clip_grad_norm_(network.parameters(), recipe.clip)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                if schedule:
                    schedule.step()
                journal.update_done()
                if journal.finished:
                    break
        journal.add_loss(sum(_from_all_ranks(float(torch.stack(losses).double().sum()))))

        network.eval()
        mine = []
        with torch.no_grad(), autocast:
            for batch in _loader(recipe, validation, list(range(len(validation))), rank):
                scores = score(network, {name: value.to(device) for name, value in batch.items()})
                mine.append({name: values.cpu() for name, values in scores.items()})
                journal.alive()
        dealt = [scores for turn in zip(*_from_all_ranks(mine), strict=True) for scores in turn]
        scores = {name: torch.cat([part[name] for part in dealt])[: len(validation)] for name in dealt[0]}
        journal.evaluated(_metrics(recipe.workload, scores), scores["prediction"].tolist())

    if plan.export and rank == 0:
        export_model(network, plan.prepared, Path(plan.out, "model"))
    journal.close()
