"""The training loop."""

from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import AutocastKwargs, DistributedDataParallelKwargs, gather_object

from accelerate_impl.data import EpochOrder, make_loader
from accelerate_impl.evaluation import evaluate
from accelerate_impl.tracking import CsvTracker
from parity.errors import RunFailed
from parity.training.checkpoint import random_state, state
from parity.training.journal import Journal
from parity.training.plan import DDP_SETTINGS, Plan
from parity.workloads.models import build_model, export_model
from parity.workloads.optimizers import build_optimizer, build_schedule


def make_accelerator(plan: Plan, log_folder: Path) -> Accelerator:
    recipe = plan.recipe
    accelerator = Accelerator(
        cpu=recipe.accelerator == "cpu",  # Without it, ranks on a CPU form no group and each trains alone.
        mixed_precision="no" if recipe.precision == "fp32" else recipe.precision,
        gradient_accumulation_steps=recipe.accumulate,
        step_scheduler_with_optimizer=False,  # Or the schedule would advance once for each rank.
        kwargs_handlers=[DistributedDataParallelKwargs(**DDP_SETTINGS), AutocastKwargs(cache_enabled=False)],
        log_with=[CsvTracker(log_folder), *(["tensorboard"] if plan.tensorboard else [])],
        project_dir=plan.out,
    )
    accelerator.init_trackers("tensorboard")
    return accelerator


def require_ddp(accelerator: Accelerator, model: Any, ranks: int) -> None:
    wrapped = isinstance(model, torch.nn.parallel.DistributedDataParallel)
    if accelerator.num_processes != ranks or (ranks > 1 and not wrapped):
        raise RunFailed(
            f"Accelerate did not set up DDP on {ranks} ranks: it sees {accelerator.num_processes}, "
            f"as {accelerator.distributed_type}. The ranks would have trained apart."
        )


def train(plan: Plan) -> None:
    recipe, start = plan.recipe, state.Start.load(plan)
    journal = Journal(plan, start.position)
    position = journal.position
    accelerator = make_accelerator(plan, journal.log_folder)

    network = build_model(recipe, plan.prepared)
    start.restore_model(network)
    optimizer = build_optimizer(recipe, network.to(accelerator.device).parameters())
    start.restore_optimizer(optimizer)
    schedule = build_schedule(recipe, optimizer, plan.schedule_length, position.update)
    order = EpochOrder(recipe, plan.prepared.train)
    model, optimizer, schedule, loader, validation = accelerator.prepare(
        network, optimizer, schedule, make_loader(plan, "train", order), make_loader(plan, "validation")
    )
    require_ddp(accelerator, model, recipe.ranks)
    start.restore_scaler(accelerator.scaler)
    start.seed_rank(accelerator.process_index)
    losses: list[torch.Tensor] = []

    def reduce_loss() -> None:
        if losses:
            journal.add_loss(float(accelerator.gather(torch.stack(losses)).double().sum()))
            losses.clear()

    def save() -> None:
        states = gather_object([random_state.capture()])
        if accelerator.is_main_process:
            state.save(plan, position, network, optimizer, accelerator.scaler, states)

    def validate() -> None:
        accelerator.log(journal.evaluated(*evaluate(accelerator, network, validation, journal)), step=position.update)

    journal.started()
    if journal.finished:
        validate()
    while not journal.finished:
        order.set_epoch(position.epoch)  # Older releases of Accelerate do not pass the epoch down to the sampler.
        batches = accelerator.skip_first_batches(loader, position.batch) if position.batch else loader
        batches.set_epoch(position.epoch)
        for batch in batches:
            with accelerator.accumulate(model):
                loss = model(**batch).loss
                accelerator.backward(loss)
                if accelerator.sync_gradients and recipe.clip:
                    accelerator.clip_grad_norm_(model.parameters(), recipe.clip)
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.detach())
            journal.batch_done()
            if not accelerator.sync_gradients:
                continue
            if schedule:
                schedule.step()
            journal.update_done()
            if journal.loss_due:
                reduce_loss()
                accelerator.log(journal.recent_loss(), step=position.update)
            if journal.finished:
                break
            if journal.save_due and not journal.epoch_done:
                reduce_loss()
                save()
        reduce_loss()
        validate()
        if journal.save_due:
            save()

    if plan.export and accelerator.is_main_process:
        export_model(network, plan.prepared, Path(plan.out, "model"))
    for tracker in accelerator.trackers:  # Not end_training(), which would also destroy the process group.
        tracker.finish()
    journal.close()
