"""Moves the starting weights by a little more than another machine's rounding would."""

from __future__ import annotations

import torch

from ..companion import Companion
from ..digest.shards import local
from ..observe.entries import Entry

_SHARE = 2e-6
"""Sixteen last places of a float32. One is too few to push across a ReLU's kink all that other kernels may.

It is applied whenever starting values are noted: when a model is met, and again at its first training call.
"""


class Nudging(Companion):
    """Runs 2k and 2k + 1 move opposite ways, so that one of them crosses any kink that is near."""

    def starting_values(self, entries: list[Entry]) -> None:
        pair, back = divmod(self.recorder.config.perturb_start or 0, 2)
        for entry in entries:
            values = local(entry.tensor).data
            if entry.kind == "parameter" and values.is_floating_point() and not self.recorder.updates:
                generator = torch.Generator().manual_seed(entry.number * 16 + pair)
                signs = torch.randint(2, values.shape, generator=generator, dtype=torch.int8, device="cpu") * 2 - 1
                share = max(_SHARE, torch.finfo(values.dtype).eps)
                values.addcmul_(values, signs.to(values), value=-share if back else share)
