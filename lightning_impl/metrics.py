"""Metrics whose values do not depend on how examples fall to ranks. torchmetrics' own means and sums use float32."""

import torch
from torchmetrics import Metric


class ExactSum(Metric):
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
