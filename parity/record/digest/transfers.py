"""Brings small results to the host together and as late as can be, since each copy makes an accelerator wait."""

from __future__ import annotations

from typing import Callable, TypeVar

import torch

T = TypeVar("T")
Later = Callable[[], T]

_waiting: dict[torch.device, list[list[torch.Tensor]]] = {}


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu()


def later(tensor: torch.Tensor) -> Later[torch.Tensor]:
    """`tensor` must stay as it is. Asking for one brings all that wait on its device."""
    box, device = [tensor], tensor.device
    queue = _waiting.setdefault(device, [])
    queue.append(box)

    def arrived() -> torch.Tensor:
        if _waiting.get(device) is queue:
            del _waiting[device]
            parts = [each[0].reshape(-1).view(torch.uint8) for each in queue]
            for each, part in zip(queue, to_host(torch.cat(parts)).split([len(part) for part in parts])):
                each[0] = part.clone().view(each[0].dtype).view(each[0].shape)
        return box[0]

    return arrived


def now(value: T) -> Later[T]:
    return lambda: value
