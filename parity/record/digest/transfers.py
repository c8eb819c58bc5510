"""Brings values from an accelerator to the host together and as late as can be, since each copy is a wait."""

from __future__ import annotations

from collections import deque
from typing import Any, Callable

import torch

from .. import devices
from .tensors import Later, T, dense, now, pieces

_ON_THE_DEVICE = 1 << 22
"""Bytes that may wait there. Any more are sent ahead, which the host does not wait for."""
_SENT_AHEAD = 1 << 30
"""Bytes of pinned memory that may lie unread."""
_MOST_TASKS = 4096


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    # as_strided, since a single element may keep a stride that `view` refuses for another type.
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


class _Parcel:
    """A tensor on its way, and then what has been read from it."""

    def __init__(self, tensor: torch.Tensor, read: Callable[[torch.Tensor], Any]) -> None:
        self.dtype, self.shape, self.size, self.read = tensor.dtype, tensor.shape, tensor.nbytes, read
        self.value: Any = None


class _Queue:
    """All that is to come from one device at the next wait."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.arrived = device, False
        self._held: list[tuple[_Parcel, torch.Tensor]] = []
        self._sent: list[tuple[list[_Parcel], torch.Tensor]] = []
        self._held_bytes = self.sent_bytes = 0

    def add(self, parcel: _Parcel, tensor: torch.Tensor) -> None:
        if parcel.size > _ON_THE_DEVICE:
            self._send([parcel], tensor)
            return
        if self._held_bytes + parcel.size > _ON_THE_DEVICE:
            self._send(*self._take())
        self._held.append((parcel, _bytes(tensor.clone(memory_format=torch.contiguous_format))))
        self._held_bytes += parcel.size

    def _take(self) -> tuple[list[_Parcel], torch.Tensor]:
        held, self._held, self._held_bytes = self._held, [], 0
        return [parcel for parcel, _ in held], torch.cat([values for _, values in held])

    def _send(self, parcels: list[_Parcel], tensor: torch.Tensor) -> None:
        host = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu", pin_memory=devices.pins_memory())
        for place, piece in zip(host.split(_ON_THE_DEVICE // 4), pieces(tensor, _ON_THE_DEVICE // 4)):
            place.copy_(piece, non_blocking=True)
        self._sent.append((parcels, host))
        self.sent_bytes += host.nbytes

    def wait(self) -> None:
        del _QUEUES[self.device]
        if not self._sent:
            parcels, joined = self._take()
            self._sent.append((parcels, joined.cpu()))
        else:
            if self._held:
                self._send(*self._take())
            devices.wait_for(self.device)  # Not only for this stream: the script may have been on another.
        sent, self._sent, self.arrived = self._sent, [], True
        for parcels, host in sent:
            for parcel, part in zip(parcels, _bytes(host).split([each.size for each in parcels])):
                aligned = part.clone() if len(parcels) > 1 else part
                parcel.value = parcel.read(aligned.view(parcel.dtype).view(parcel.shape))


_QUEUES: dict[torch.device, _Queue] = {}


def later(tensor: torch.Tensor, read: Callable[[torch.Tensor], T]) -> Later[T]:
    """What `read` makes of a dense tensor's present values, on the host. Asking for one brings all from its device."""
    if tensor.is_cpu:
        return now(read(tensor.contiguous()))
    if not tensor.numel():
        return now(read(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")))
    if tensor.device in _QUEUES and _QUEUES[tensor.device].sent_bytes > _SENT_AHEAD:
        _QUEUES[tensor.device].wait()
    queue, parcel = _QUEUES.setdefault(tensor.device, _Queue(tensor.device)), _Parcel(tensor, read)
    queue.add(parcel, tensor)

    def value() -> T:
        if not queue.arrived:
            queue.wait()
        found: T = parcel.value
        return found

    return value


def number_later(value: Any) -> Later[Any]:
    """A number, which may be in a tensor."""
    return later(dense(value), torch.Tensor.item) if torch.is_tensor(value) else now(value)


class Backlog:
    """Bookkeeping that needs values from the device. It is done in order, once the update is over."""

    def __init__(self) -> None:
        self.on = False
        self._tasks: deque[Callable[[], None]] = deque()

    def add(self, task: Callable[[], None]) -> None:
        self._tasks.append(task)
        if not self.on or len(self._tasks) > _MOST_TASKS:
            self.catch_up()

    def catch_up(self) -> None:
        while self._tasks:
            self._tasks.popleft()()
