"""The training loop."""

from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import AutocastKwargs, DistributedDataParallelKwargs, InitProcessGroupKwargs

from accelerate_impl.extensions import CsvTracker, EpochOrder, PortableAccelerator, make_loader
from accelerate_impl.tasks import BUILT_IN, Task
from parity.errors import RunFailed
from parity.training.plan import DDP_SETTINGS, Plan
from parity.training.progress import Progress
from parity.training.state import StartState
from parity.workloads.run_contract import build_model, build_schedule, export_model, load_examples, stepped_by


def make_accelerator(plan: Plan, start: StartState, log_folder: Path) -> PortableAccelerator:
    recipe = plan.recipe
    # Left to itself on a CPU, Accelerate takes MPI where torch has it, and each rank trains alone.
    group = InitProcessGroupKwargs(backend="gloo" if recipe.accelerator == "cpu" else "nccl")
    accelerator = PortableAccelerator(
        plan,
        start,
        cpu=recipe.accelerator == "cpu",  # Without it, ranks on a CPU form no group and each trains alone.
        mixed_precision="no" if recipe.precision == "fp32" else recipe.precision,
        gradient_accumulation_steps=recipe.accumulate,
        step_scheduler_with_optimizer=False,  # Or the schedule would advance once for each rank.
        # Autocast's cache of weights is off in Lightning, and with it on, gradients differ.
        kwargs_handlers=[DistributedDataParallelKwargs(**DDP_SETTINGS), AutocastKwargs(cache_enabled=False), group],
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


@torch.no_grad()
def evaluate(accelerator: Accelerator, task: Task, network: Any, loader: Any, progress: Progress) -> None:
    network.eval()
    gathered = []
    for batch in loader:
        with accelerator.autocast():  # `prepare` wraps only `forward`, and decoding calls the encoder directly.
            scores = task.scores(network, batch)
        gathered.append(accelerator.gather_for_metrics(scores))  # Drops the examples that only fill the last batches.
        progress.alive()
    network.train()
    scores = {name: torch.cat([part[name] for part in gathered]).cpu() for name in gathered[0]}
    metrics = task.metrics(scores) | {"examples": len(next(iter(scores.values())))}
    predictions = scores["prediction"].tolist() if "prediction" in scores else None
    accelerator.log(progress.evaluated(metrics, predictions), step=progress.position.update)


def train(plan: Plan) -> None:
    workload, recipe, start = plan.workload, plan.recipe, StartState.load(plan)
    task = BUILT_IN.get(type(workload), Task)(workload)
    position, progress = start.position, Progress(plan, start.position)
    accelerator = make_accelerator(plan, start, progress.log_folder)

    if accelerator.is_local_main_process:
        workload.prepare()
    accelerator.wait_for_everyone()
    train_set, validation_set = load_examples(workload)
    order, network = EpochOrder(recipe, train_set), build_model(workload).to(accelerator.device)
    optimizer = workload.build_optimizer(network)
    schedule = build_schedule(workload, optimizer, plan.schedule_length, position.update)
    model, optimizer, schedule, loader, validation = accelerator.prepare(
        task.trained(network),
        optimizer,
        schedule,
        make_loader(recipe, train_set, order),
        make_loader(recipe, validation_set),
    )
    require_ddp(accelerator, model, recipe.ranks)
    accelerator.keep(network, optimizer)
    accelerator.load_state()
    losses: list[torch.Tensor] = []

    def reduce_loss() -> None:
        if losses:
            progress.add_loss(float(accelerator.gather(torch.stack(losses)).double().sum()))
            losses.clear()

    progress.started()
    if progress.finished:
        evaluate(accelerator, task, network, validation, progress)
    while not progress.finished:
        order.set_epoch(position.epoch)  # Older releases of Accelerate do not pass the epoch down to the sampler.
        batches = accelerator.skip_first_batches(loader, position.batch) if position.batch else loader
        batches.set_epoch(position.epoch)  # Accelerate counts from 0, and not at all through a loader that skips.
        for batch in batches:
            with accelerator.accumulate(model):
                loss = task.loss(model, batch)
                accelerator.backward(loss)
                if accelerator.sync_gradients and recipe.clip:
                    accelerator.clip_grad_norm_(stepped_by(optimizer), recipe.clip)
                optimizer.step()
                optimizer.zero_grad()  # Before backward, this would discard the accumulation window.
            losses.append(loss.detach())
            progress.batch_done()
            if not accelerator.sync_gradients:
                continue
            if schedule:
                schedule.step()
            progress.update_done()
            if progress.loss_due:
                reduce_loss()
                accelerator.log(progress.recent_loss(), step=position.update)
            if progress.finished:
                break
            if progress.save_due and not progress.epoch_done:
                reduce_loss()
                accelerator.save_state()
        reduce_loss()
        evaluate(accelerator, task, network, validation, progress)
        if progress.save_due:
            accelerator.save_state()

    if plan.export and accelerator.is_main_process:
        export_model(workload, network, Path(plan.out, "model"))
    for tracker in accelerator.trackers:  # Not end_training(), which would also destroy the process group.
        tracker.finish()
    progress.close()
