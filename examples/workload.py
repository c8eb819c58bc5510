"""A workload of your own, in one file: parity run examples/workload.py --devices 2"""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Dataset

import parity

SIZE, ANGLES = 16, 4
Batch = list[torch.Tensor]


class Stripes(Dataset):
    """Noisy stripes at one of four angles."""

    def __init__(self, count: int, noise: float, augment: bool) -> None:
        self.labels, self.augment = torch.randint(ANGLES, (count,)), augment
        y, x = torch.meshgrid(torch.arange(SIZE), torch.arange(SIZE), indexing="ij")
        angle = (self.labels * torch.pi / ANGLES).view(-1, 1, 1, 1)
        waves = torch.sin(x * angle.cos() + y * angle.sin() + 6 * torch.rand(count, 1, 1, 1))
        self.images = waves + noise * torch.randn_like(waves)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        image = self.images[index]
        if self.augment:  # Parity seeds the random streams anew for each example in each epoch.
            image = image.roll(torch.randint(-2, 3, (2,)).tolist(), (1, 2)) * (0.5 + torch.rand(()))
        return image, self.labels[index]


@dataclass
class Angles(parity.Workload):
    width: int = 8
    """Channels in each convolution."""
    noise: float = 1.5
    """The standard deviation of each pixel's noise."""

    presets = {
        "quick": {"epochs": 3, "batch_size": 16, "learning_rate": 0.01},
        "long": {"epochs": 20, "batch_size": 64, "learning_rate": 0.003, "width": 32},
    }

    def examples(self) -> tuple[Stripes, Stripes]:
        return Stripes(700, self.noise, augment=True), Stripes(150, self.noise, augment=False)

    def build_model(self) -> nn.Module:
        def block(inputs: int) -> list[nn.Module]:
            return [nn.Conv2d(inputs, self.width, 3, bias=False), nn.BatchNorm2d(self.width), nn.ReLU()]

        head = [nn.AvgPool2d(SIZE - 4), nn.Flatten(), nn.Dropout(0.1), nn.Linear(self.width, ANGLES)]
        return nn.Sequential(*block(1), *block(self.width), *head)

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        images, labels = batch
        return cross_entropy(model(images), labels)

    def scores(self, model: nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
        images, labels = batch
        logits = model(images)
        return {"accuracy": logits.argmax(1) == labels, "loss": cross_entropy(logits, labels, reduction="none")}
