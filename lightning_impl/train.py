"""The Trainer's wiring."""

from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy

from lightning_impl.callbacks import Bookkeeping
from lightning_impl.data import Kgt5Data, MrpcData, PolarityData
from lightning_impl.modules import Kgt5Module, MrpcModule, PolarityModule
from parity.errors import RunFailed
from parity.training.checkpoint.state import Start
from parity.training.journal import Journal
from parity.training.plan import DDP_SETTINGS, Plan
from parity.workloads.models import export_model

WORKLOADS: dict[str, Any] = {
    "mrpc": (MrpcModule, MrpcData),
    "polarity": (PolarityModule, PolarityData),
    "kgt5": (Kgt5Module, Kgt5Data),
}
PRECISIONS: dict[str, Any] = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}


def train(plan: Plan) -> None:
    recipe, start = plan.recipe, Start.load(plan)
    journal = Journal(plan, start.position)
    module_class, data_class = WORKLOADS[recipe.workload]
    module, data = module_class(journal, start), data_class(plan, journal.position)

    loggers: list[Any] = [CSVLogger(journal.log_folder, name="", version="")]
    if plan.tensorboard:
        loggers.append(TensorBoardLogger(plan.out, name="tensorboard", version="", default_hp_metric=False))
    backend = "nccl" if recipe.accelerator == "cuda" else "gloo"
    trainer = L.Trainer(
        accelerator=recipe.accelerator,
        devices=recipe.devices,
        num_nodes=recipe.ranks // recipe.devices,
        strategy=DDPStrategy(process_group_backend=backend, **DDP_SETTINGS) if recipe.ranks > 1 else "auto",
        plugins=[TorchElasticEnvironment()],
        precision=PRECISIONS[recipe.precision],
        max_epochs=max(1, recipe.epochs - journal.position.epoch),
        accumulate_grad_batches=recipe.accumulate,
        gradient_clip_val=recipe.clip,
        use_distributed_sampler=False,
        reload_dataloaders_every_n_epochs=1,
        num_sanity_val_steps=0,
        inference_mode=False,
        callbacks=[Bookkeeping(module)],
        logger=loggers,
        default_root_dir=plan.out,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if trainer.world_size != recipe.ranks:
        raise RunFailed(f"Lightning set up {trainer.world_size} of {recipe.ranks} ranks.")

    if journal.finished:
        trainer.validate(module, data, verbose=False)
    else:
        trainer.fit(module, data)
    if plan.export and trainer.is_global_zero:
        export_model(module.model, plan.prepared, Path(plan.out, "model"))
    journal.close()
