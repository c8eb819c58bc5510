"""Parameters that mirror the trained ones and that no optimizer has, such as a moving average's."""

from __future__ import annotations

import weakref

import torch

from ...trace.format import pack_digests
from ..digest.digests import digests
from ..digest.fields import readable
from .census import Census
from .entries import Entry


class Copies:
    """Such a model may be neither called nor saved until training is over, so each parameter is noted as it is made."""

    def __init__(self) -> None:
        self.made: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self.due = True

    def describe(self, census: Census, trained: list[Entry]) -> str:
        self.due = False
        models, shapes = {entry.model for entry in trained}, {entry.tensor.shape for entry in trained}
        own = {id(entry.tensor) for entry in census.entries if entry.model in models}
        others = [
            each for key, each in list(self.made.items()) if key not in own and not torch.nn.parameter.is_lazy(each)
        ]
        return pack_digests(digests([each for _, each in readable(("", t) for t in others if t.shape in shapes)]))
