"""What the loop needs from a workload, and how any workload gives it."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from parity.workloads.interface import Workload
from parity.workloads.models import Objective

Scores = dict[str, torch.Tensor]


def mean(values: torch.Tensor) -> float:
    return float(values.double().mean())


class Task(ABC):
    def __init__(self, workload: Workload) -> None:
        self.workload = workload

    def trained(self, network: torch.nn.Module) -> torch.nn.Module:
        """The module to give to `prepare`."""
        return network

    @abstractmethod
    def loss(self, model: Any, batch: Any) -> torch.Tensor: ...

    @abstractmethod
    def scores(self, network: Any, batch: Any) -> Scores:
        """One row for each example."""

    @abstractmethod
    def metrics(self, scores: Scores) -> dict[str, float]: ...


class GeneralTask(Task):
    def trained(self, network: torch.nn.Module) -> torch.nn.Module:
        # Accelerate's autocast ends with the prepared module's forward, and Lightning's covers the loss too.
        return Objective(self.workload, network)

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        return model(batch)

    def scores(self, network: Any, batch: Any) -> Scores:
        return self.workload.scores(network, batch)

    def metrics(self, scores: Scores) -> dict[str, float]:
        return self.workload.metrics(scores)
