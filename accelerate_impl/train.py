"""The training loop."""

from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import AutocastKwargs, DistributedDataParallelKwargs, InitProcessGroupKwargs

from accelerate_impl.checkpoints import PortableAccelerator
from accelerate_impl.data import EpochOrder, make_loader
from accelerate_impl.kgt5 import Kgt5Task
from accelerate_impl.mrpc import MrpcTask
from accelerate_impl.polarity import PolarityTask
from accelerate_impl.task import GeneralTask, Task
from accelerate_impl.tracking import CsvTracker
from parity.errors import RunFailed
from parity.training.checkpoint.state import Start
from parity.training.journal import Journal
from parity.training.plan import DDP_SETTINGS, Plan
from parity.workloads.examples import load_examples
from parity.workloads.kgt5 import Kgt5
from parity.workloads.models import build_model, build_schedule, export_model, stepped_by
from parity.workloads.mrpc import Mrpc
from parity.workloads.polarity import Polarity

WRITTEN_OUT: dict[type, type[Task]] = {Mrpc: MrpcTask, Polarity: PolarityTask, Kgt5: Kgt5Task}


def make_accelerator(plan: Plan, start: Start, log_folder: Path) -> PortableAccelerator:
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
def evaluate(accelerator: Accelerator, task: Task, network: Any, loader: Any, journal: Journal) -> None:
    network.eval()
    gathered = []
    for batch in loader:
        with accelerator.autocast():  # `prepare` wraps only `forward`, and decoding calls the encoder directly.
            scores = task.scores(network, batch)
        gathered.append(accelerator.gather_for_metrics(scores))  # Drops the examples that only fill the last batches.
        journal.alive()
    network.train()
    scores = {name: torch.cat([part[name] for part in gathered]).cpu() for name in gathered[0]}
    metrics = task.metrics(scores) | {"examples": len(next(iter(scores.values())))}
    predictions = scores["prediction"].tolist() if "prediction" in scores else None
    accelerator.log(journal.evaluated(metrics, predictions), step=journal.position.update)


def train(plan: Plan) -> None:
    workload, recipe, start = plan.workload, plan.recipe, Start.load(plan)
    task = WRITTEN_OUT.get(type(workload), GeneralTask)(workload)
    position, journal = start.position, Journal(plan, start.position)
    accelerator = make_accelerator(plan, start, journal.log_folder)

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
            journal.add_loss(float(accelerator.gather(torch.stack(losses)).double().sum()))
            losses.clear()

    journal.started()
    if journal.finished:
        evaluate(accelerator, task, network, validation, journal)
    while not journal.finished:
        order.set_epoch(position.epoch)  # Older releases of Accelerate do not pass the epoch down to the sampler.
        batches = accelerator.skip_first_batches(loader, position.batch) if position.batch else loader
        batches.set_epoch(position.epoch)
        for batch in batches:
            with accelerator.accumulate(model):
                loss = task.loss(model, batch)
                accelerator.backward(loss)
                if accelerator.sync_gradients and recipe.clip:
                    accelerator.clip_grad_norm_(stepped_by(optimizer), recipe.clip)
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
                accelerator.save_state()
        reduce_loss()
        evaluate(accelerator, task, network, validation, journal)
        if journal.save_due:
            accelerator.save_state()

    if plan.export and accelerator.is_main_process:
        export_model(workload, network, Path(plan.out, "model"))
    for tracker in accelerator.trackers:  # Not end_training(), which would also destroy the process group.
        tracker.finish()
    journal.close()
