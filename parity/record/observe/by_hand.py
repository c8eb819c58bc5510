"""Updates that a script makes with no optimizer. One is over when the weights are next seen to have changed."""

from __future__ import annotations

from typing import Any

import torch

from ...trace.format import BY_HAND, Summary
from ..digest.fields import leaves, readable
from ..digest.summaries import summarise
from .census import Census
from .entries import Entry
from .optimizers import Stepper


def leaves_of_graph(loss: Any) -> list[torch.Tensor]:
    """The tensors that a backward pass will leave gradients in."""
    nodes = [tensor.grad_fn for _, tensor in leaves(loss) if tensor.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return [node.variable for node in reversed(nodes) if hasattr(node, "variable")]


class ByHand(Stepper):
    kind = BY_HAND

    def __init__(self) -> None:
        super().__init__(number=-1, where=None)
        self.gradients: dict[int, Summary] = {}
        self._trained: dict[Entry, None] = {}
        self._before: dict[Entry, int] = {}
        """The digest of each tensor that has had a gradient since the last update."""

    def groups(self) -> list[dict[str, Any]]:
        return [{"params": [entry.tensor for entry in self._trained], "lr": None}]

    def members(self, census: Census) -> list[list[Entry]]:
        return [list(self._trained)]

    def begin(self, census: Census, entries: list[Entry]) -> None:
        self._trained.update(dict.fromkeys(entries))
        new = census.read(entry for entry in entries if entry not in self._before)
        self._before.update({census.entries[number]: summary[0] for number, summary in new.items()})

    def take_gradients(self, census: Census, entries: list[Entry], returned: list[Any] | None) -> None:
        """Read at once, since the script clears them as it steps."""
        if returned is None:
            self.gradients.update(census.read(entries, gradients=True))
            return
        found = readable((str(entry.number), value) for entry, value in zip(entries, returned) if value is not None)
        self.gradients.update(zip((int(number) for number, _ in found), summarise([value for _, value in found])))

    def has_stepped(self, census: Census) -> bool:
        now = census.read(self._before)
        return any(now[entry.number][0] != digest for entry, digest in self._before.items() if entry.number in now)

    def close(self) -> dict[int, Summary]:
        gradients, self.gradients, self._before = self.gradients, {}, {}
        return gradients
