"""What the three LightningModules share: the training step, the optimizer and the gathering of validation results."""

from typing import Any

import lightning as L
import torch
from torchmetrics import Metric

from parity.training.checkpoint.state import Start
from parity.training.journal import Journal
from parity.workloads.examples import Batch
from parity.workloads.models import build_model
from parity.workloads.optimizers import build_optimizer, build_schedule


class ExactSum(Metric):
    """A sum in float64, so that it does not depend on how examples fall to ranks. SumMetric rounds to float32."""

    total: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, values: torch.Tensor) -> None:
        self.total += values.double().sum()

    def compute(self) -> torch.Tensor:
        return self.total


class WorkloadModule(L.LightningModule):
    def __init__(self, journal: Journal, start: Start) -> None:
        super().__init__()
        self.journal, self.start, self.plan = journal, start, journal.plan
        self.model = build_model(self.plan.recipe, self.plan.prepared)
        start.restore_model(self.model)
        self.train_loss = ExactSum()
        self.losses: list[torch.Tensor] = []
        self.predictions: list[torch.Tensor] = []

    def configure_optimizers(self) -> Any:
        optimizer = build_optimizer(self.plan.recipe, self.model.parameters())
        self.start.restore_optimizer(optimizer)
        schedule = build_schedule(self.plan.recipe, optimizer, self.plan.schedule_length, self.journal.position.update)
        if schedule is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_gradient_clipping(self, optimizer: Any, gradient_clip_val: Any = None, *_: Any, **__: Any) -> None:
        # Lightning's own clipping refuses a fused optimizer under mixed precision, even bf16, which scales nothing.
        if gradient_clip_val:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), gradient_clip_val)

    def on_train_start(self) -> None:
        # Here and no earlier, because setting up DDP applies the global seed again.
        self.start.seed_rank(self.global_rank)
        self.journal.started()

    def training_step(self, batch: Batch, batch_idx: int) -> torch.Tensor:
        loss: torch.Tensor = self.model(**batch).loss
        self.losses.append(loss.detach())
        return loss

    def reduce_train_loss(self) -> float:
        """The loss since the last call, summed over ranks. `self.log(sync_dist=True)` would sync on every step."""
        self.train_loss.update(torch.stack(self.losses) if self.losses else torch.zeros((), device=self.device))
        total = float(self.train_loss.compute())
        self.train_loss.reset()
        self.losses.clear()
        return total

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        scores = self.score(batch)
        first = (batch_idx * self.trainer.world_size + self.global_rank) * self.plan.recipe.batch_size
        # Examples past the end of the data set only fill the last batches, and must not count.
        real = torch.arange(len(scores["prediction"]), device=self.device) + first < self.plan.prepared.validation
        self.count(scores, real)
        self.predictions.append(scores["prediction"])
        self.journal.alive()

    def validation_results(self) -> tuple[dict[str, float], list[int]]:
        """The metrics over all ranks, and each example's prediction in the data set's order."""
        if self.trainer.world_size > 1:
            gathered: Any = self.all_gather(torch.stack(self.predictions))
            self.predictions = [gathered.transpose(0, 1).flatten()]
        predictions = torch.cat(self.predictions)[: self.plan.prepared.validation].tolist()
        self.predictions.clear()
        return self.summarise(), predictions

    def score(self, batch: Batch) -> Batch:
        """One value of each kind for each example."""
        raise NotImplementedError

    def count(self, scores: Batch, real: torch.Tensor) -> None:
        """Update the metrics with the examples that are `real`."""
        raise NotImplementedError

    def summarise(self) -> dict[str, float]:
        """Compute and reset the metrics."""
        raise NotImplementedError
