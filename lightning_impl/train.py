"""The Trainer's wiring."""

from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy

from lightning_impl.built_in import ClassifierModule, Kgt5Module, MrpcModule, TextData
from lightning_impl.callbacks import ExactResume, LogAndSave, PortableCheckpointIO
from lightning_impl.modules import GeneralData, GeneralModule
from parity.errors import RunFailed
from parity.training.plan import DDP_SETTINGS, Plan
from parity.training.progress import Progress
from parity.training.state import StartState
from parity.workloads.kgt5 import Kgt5
from parity.workloads.mrpc import Mrpc
from parity.workloads.polarity import Polarity
from parity.workloads.run_contract import export_model

BUILT_IN: dict[type, Any] = {
    Mrpc: (MrpcModule, TextData),
    Polarity: (ClassifierModule, TextData),
    Kgt5: (Kgt5Module, TextData),
}
PRECISIONS: dict[str, Any] = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}


def train(plan: Plan) -> None:
    recipe, start = plan.recipe, StartState.load(plan)
    progress = Progress(plan, start.position)
    module_class, data_class = BUILT_IN.get(type(plan.workload), (GeneralModule, GeneralData))
    module, data = module_class(plan.workload, plan.schedule_length), data_class(plan.workload, start.position)

    loggers: list[Any] = [CSVLogger(progress.log_folder, name="", version="")]
    if plan.tensorboard:
        loggers.append(TensorBoardLogger(plan.out, name="tensorboard", version="", default_hp_metric=False))
    trainer = L.Trainer(
        accelerator=recipe.accelerator,
        devices=recipe.devices,
        num_nodes=recipe.ranks // recipe.devices,
        strategy=DDPStrategy(**DDP_SETTINGS) if recipe.ranks > 1 else "auto",
        # The ranks are already running. Named, so that Lightning never takes their layout from SLURM's variables.
        plugins=[TorchElasticEnvironment(), PortableCheckpointIO(plan, start)],
        precision=PRECISIONS[recipe.precision],
        max_epochs=max(1, recipe.epochs - progress.position.epoch),
        accumulate_grad_batches=recipe.accumulate,
        gradient_clip_val=recipe.clip,
        use_distributed_sampler=False,  # The DataModule has sharded the batches already.
        reload_dataloaders_every_n_epochs=1,  # Or every epoch would have the first one's order.
        num_sanity_val_steps=0,  # LogAndSave would take a sanity check for an evaluation.
        inference_mode=False,  # A tensor that a model caches in that mode cannot be used in training afterwards.
        callbacks=[ExactResume(start), LogAndSave(progress)],
        logger=loggers,
        default_root_dir=plan.out,
        enable_checkpointing=False,  # LogAndSave says when to save.
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if trainer.world_size != recipe.ranks:
        raise RunFailed(f"Lightning set up {trainer.world_size} of {recipe.ranks} ranks.")

    if progress.finished:
        trainer.validate(module, data, ckpt_path=plan.start, verbose=False)
    else:
        trainer.fit(module, data, ckpt_path=plan.start)
    if plan.export and trainer.is_global_zero:
        export_model(plan.workload, module.model, Path(plan.out, "model"))
    progress.close()
