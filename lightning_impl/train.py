"""The Trainer's wiring."""

from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy

from lightning_impl.callbacks import Progress
from lightning_impl.checkpoints import ExactResume, PortableCheckpointIO
from lightning_impl.general import GeneralData, GeneralModule
from lightning_impl.kgt5 import Kgt5Data, Kgt5Module
from lightning_impl.mrpc import MrpcData, MrpcModule
from lightning_impl.polarity import PolarityData, PolarityModule
from parity.errors import RunFailed
from parity.training.checkpoint.state import Start
from parity.training.journal import Journal
from parity.training.plan import DDP_SETTINGS, Plan
from parity.workloads.kgt5 import Kgt5
from parity.workloads.models import export_model
from parity.workloads.mrpc import Mrpc
from parity.workloads.polarity import Polarity

WRITTEN_OUT: dict[type, Any] = {
    Mrpc: (MrpcModule, MrpcData),
    Polarity: (PolarityModule, PolarityData),
    Kgt5: (Kgt5Module, Kgt5Data),
}
PRECISIONS: dict[str, Any] = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}


def train(plan: Plan) -> None:
    recipe, start = plan.recipe, Start.load(plan)
    journal = Journal(plan, start.position)
    module_class, data_class = WRITTEN_OUT.get(type(plan.workload), (GeneralModule, GeneralData))
    module, data = module_class(plan.workload, plan.schedule_length), data_class(plan.workload, start.position)

    loggers: list[Any] = [CSVLogger(journal.log_folder, name="", version="")]
    if plan.tensorboard:
        loggers.append(TensorBoardLogger(plan.out, name="tensorboard", version="", default_hp_metric=False))
    backend = "nccl" if recipe.accelerator == "cuda" else "gloo"
    trainer = L.Trainer(
        accelerator=recipe.accelerator,
        devices=recipe.devices,
        num_nodes=recipe.ranks // recipe.devices,
        strategy=DDPStrategy(process_group_backend=backend, **DDP_SETTINGS) if recipe.ranks > 1 else "auto",
        plugins=[TorchElasticEnvironment(), PortableCheckpointIO(plan, start)],
        precision=PRECISIONS[recipe.precision],
        max_epochs=max(1, recipe.epochs - journal.position.epoch),
        accumulate_grad_batches=recipe.accumulate,
        gradient_clip_val=recipe.clip,
        use_distributed_sampler=False,
        reload_dataloaders_every_n_epochs=1,
        num_sanity_val_steps=0,
        inference_mode=False,
        callbacks=[ExactResume(start), Progress(journal)],
        logger=loggers,
        default_root_dir=plan.out,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if trainer.world_size != recipe.ranks:
        raise RunFailed(f"Lightning set up {trainer.world_size} of {recipe.ranks} ranks.")

    if journal.finished:
        trainer.validate(module, data, ckpt_path=plan.start, verbose=False)
    else:
        trainer.fit(module, data, ckpt_path=plan.start)
    if plan.export and trainer.is_global_zero:
        export_model(plan.workload, module.model, Path(plan.out, "model"))
    journal.close()
