"""The DataModule and the LightningModule of any workload, and the parts that the built-in ones share with them.

Modules log with `logger=False`, because Lightning would number a resumed run's steps from 0. `LogAndSave` passes the
values on to the loggers.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric

from parity.training.progress import RunPosition
from parity.workloads.interface import Workload
from parity.workloads.run_contract import build_model, build_schedule, load_examples, on_device, stepped_by


def shard_batches(order: list[int], batch_size: int, rank: int, ranks: int) -> list[list[int]]:
    """This rank's batches, when whole batches go to the ranks in turn. On several ranks the tail wraps round."""
    round_size = batch_size * ranks
    total = len(order) if ranks == 1 else -(-len(order) // round_size) * round_size
    filled = [order[index % len(order)] for index in range(total)]
    return [filled[start : start + batch_size] for start in range(rank * batch_size, total, round_size)]


class ShardedData(L.LightningDataModule):
    """Shards batches itself, because Lightning's DistributedSampler strides over examples and always shuffles.

    The Trainer asks for a new training loader each epoch, which starts at `position`. That is all resuming needs.
    """

    def __init__(self, workload: Workload, position: RunPosition) -> None:
        super().__init__()
        self.workload, self.recipe, self.position = workload, workload.recipe, position

    def prepare_data(self) -> None:
        self.workload.prepare()

    def epoch_order(self, size: int) -> list[int]:
        if not self.recipe.shuffle:
            return list(range(size))
        generator = torch.Generator().manual_seed(self.recipe.seed + self.position.epoch)
        return torch.randperm(size, generator=generator).tolist()

    def loader(self, examples: Dataset, collate: Callable[..., Any], order: list[int], skip: int = 0) -> DataLoader:
        assert self.trainer is not None
        batches = shard_batches(order, self.recipe.batch_size, self.trainer.global_rank, self.trainer.world_size)
        return DataLoader(
            examples,
            batch_sampler=batches[skip:],
            collate_fn=collate,
            num_workers=self.recipe.num_workers,
            generator=torch.Generator(),  # Or each iter() would draw from the stream that dropout uses.
        )


class RecipeModule(L.LightningModule):
    """The model, the optimizer, and telling real examples from those that only fill a batch."""

    def __init__(self, workload: Workload, total_updates: int) -> None:
        super().__init__()
        self.workload, self.total_updates, self.updates_done = workload, total_updates, 0
        self.strict_loading = False  # A checkpoint has tied weights once.

    def setup(self, stage: str) -> None:
        self.model = build_model(self.workload)  # After the DataModule's setup, since a model may depend on its data.

    def on_validation_model_train(self) -> None:
        self.train()  # Lightning would only put the flags back, and a layer may do more in `train`, as LoRA's do.

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.updates_done = checkpoint["updates_done"]

    def configure_optimizers(self) -> Any:
        optimizer = self.workload.build_optimizer(self.model)
        schedule = build_schedule(self.workload, optimizer, self.total_updates, self.updates_done)
        if schedule is None:
            return optimizer
        # With no interval, Lightning would step the schedule once an epoch.
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_gradient_clipping(self, optimizer: Any, gradient_clip_val: Any = None, *_: Any, **__: Any) -> None:
        # Lightning's own clipping refuses a fused optimizer under mixed precision, even bf16, which scales nothing.
        if gradient_clip_val:
            scaler = getattr(self.trainer.precision_plugin, "scaler", None)
            # Lightning leaves the loss scale in the gradients for a fused step to take out, which is too late to clip.
            if scaler and getattr(optimizer, "_step_supports_amp_scaling", False):
                scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(stepped_by(optimizer), gradient_clip_val)

    @property
    def validation_size(self) -> int:
        loader: Any = self.trainer.val_dataloaders
        return len(loader.dataset)

    def real(self, values: torch.Tensor, batch_idx: int) -> torch.Tensor:
        """Which rows of a validation batch count. Those past the end of the data set only fill the last batches."""
        first = (batch_idx * self.trainer.world_size + self.global_rank) * self.workload.recipe.batch_size
        return torch.arange(len(values), device=values.device) + first < self.validation_size

    def gather_in_order(self, batches: list[torch.Tensor]) -> torch.Tensor:
        """From each validation batch's rows on this rank, one row for each example."""
        if self.trainer.world_size == 1:
            return torch.cat(batches)
        gathered: Any = self.all_gather(torch.stack(batches).to(self.device))
        return gathered.transpose(0, 1).flatten(0, 2)[: self.validation_size]


class GeneralData(ShardedData):
    def setup(self, stage: str) -> None:
        self.train_set, self.validation_set = load_examples(self.workload)

    def train_dataloader(self) -> DataLoader:
        self.train_set.epoch = self.position.epoch
        order = self.train_set.arranged(self.epoch_order(len(self.train_set)))
        return self.loader(self.train_set, self.train_set.collate, order, skip=self.position.batch)

    def val_dataloader(self) -> DataLoader:
        return self.loader(self.validation_set, self.validation_set.collate, list(range(len(self.validation_set))))

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return on_device(batch, device)  # Lightning's own refuses a frozen dataclass.


class GeneralModule(RecipeModule):
    """Any workload, through its own loss, scores and metrics."""

    def training_step(self, batch: Any) -> torch.Tensor:
        loss = self.workload.loss(self.model, batch)
        self.log("train_loss", loss, logger=False)
        return loss

    def on_validation_epoch_start(self) -> None:
        self.scores: dict[str, list[torch.Tensor]] = defaultdict(list)

    def validation_step(self, batch: Any) -> torch.Tensor | None:
        scores = self.workload.scores(self.model, batch)
        for name, values in scores.items():
            self.scores[name].append(values)
        return scores.get("prediction")

    def on_validation_epoch_end(self) -> None:
        scores = {name: self.gather_in_order(batches).cpu() for name, batches in self.scores.items()}
        metrics = self.workload.metrics(scores) | {"examples": len(next(iter(scores.values())))}
        self.log_dict({f"val_{name}": float(value) for name, value in metrics.items()}, logger=False)


class ExactSum(Metric):
    """torchmetrics' own sums and means use float32, and so depend on how examples fall to ranks."""

    total: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, values: torch.Tensor) -> None:
        self.total += values.double().sum()

    def compute(self) -> torch.Tensor:
        return self.total


class ExactMean(ExactSum):
    count: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("count", torch.zeros((), dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, values: torch.Tensor, counts: torch.Tensor | None = None) -> None:
        """`counts` says of how many items each value is the sum."""
        super().update(values)
        self.count += len(values) if counts is None else counts.sum()

    def compute(self) -> torch.Tensor:
        return self.total / self.count
