"""Signs of a fault that need no second run, and that no update holds."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from ...trace.format import Record
from .. import context
from ..digest.digests import sampled
from .calls import Call
from .census import Census
from .loaders import Pass

_MOST = 8


def _prefix(key: str, others: set[str]) -> str | None:
    """What must be taken off the front of `key` to leave one of `others`."""
    cuts = (place + 1 for place, letter in enumerate(key) if letter == ".")
    return next((key[:cut] for cut in cuts if key[cut:] in others), None)


class Loads:
    """Calls of `load_state_dict` that were meant for parameters, and missed them."""

    def __init__(self) -> None:
        self.missed: list[Record] = []
        self._suspects: list[tuple[Record, list[torch.Tensor], str | None]] = []

    def note(self, module: torch.nn.Module, given: Any, result: Any) -> None:
        missing, unexpected = (set(getattr(result, name, ())) for name in ("missing_keys", "unexpected_keys"))
        own = dict(module.named_parameters())
        loaded = {id(tensor) for name, tensor in own.items() if name not in missing}
        self._suspects = [each for each in self._suspects if loaded.isdisjoint(map(id, each[1]))]
        if not (missing and unexpected):
            return
        extra = {key[len(cut) :]: cut for key in unexpected if (cut := _prefix(key, missing))}
        lacking = {name: cut for name in missing if (cut := _prefix(name, unexpected))}
        keys = {name: cut + name for name, cut in extra.items()} | {n: n[len(cut) :] for n, cut in lacking.items()}
        names = [
            name for name in own if name in keys and getattr(given.get(keys[name]), "shape", None) == own[name].shape
        ]
        record: Record = {"where": context.where(), "keys": len(given), "matched": len(given) - len(unexpected)}
        if names:
            record.update(prefix=extra.get(names[0]) or lacking[names[0]], in_the_keys=names[0] in extra)
        elif not record["matched"]:
            names = list(own)
        if names and len(self._suspects) < _MOST:
            tensors: list[torch.Tensor] = [own[name] for name in names]
            self._suspects.append(({**record, "missed": len(names), "first": names[0]}, tensors, sampled(tensors)))

    def confirm(self, census: Census) -> None:
        """Once a model is in use: a script may try one way to load, and then another."""
        for record, tensors, then in self._suspects:
            if then and not census.is_new(tensors[0]) and sampled(tensors) == then and len(self.missed) < _MOST:
                self.missed.append(record)
        self._suspects = []


class Evaluated:
    """Passes over loaders whose batches were only evaluated. One of a training set's size may be refreshing a norm."""

    def __init__(self) -> None:
        self.training: dict[int | None, str | None] = {}
        """The size of each data set that is trained on, and where its loader is used."""
        self.gathers: set[str] = set()
        """Accelerate's ways of gathering that the script has used."""
        self._by_size: dict[int | None, Record] = {}

    def trained(self, calls: list[Call]) -> None:
        self.training.update({batch.size: batch.source.facts["where"] for call in calls for batch in call.batches})

    def evaluated(self, call: Call) -> None:
        for batch in call.batches[:1]:
            if batch.size in self._by_size or len(self._by_size) < _MOST:
                record = self._by_size.setdefault(batch.size, self._blank(batch.source))
                record["batches"] += 1
                inputs = {field.digest for field in call.inputs}
                if call.model.trained_on and not call.grad and any(field.digest in inputs for field in batch.fields):
                    record["with_dropout"] += bool(call.modes.counts["dropout on"])
                    record["with_statistics"] += bool(call.modes.counts["norm on"] and _keeps_statistics(call))

    def _blank(self, source: Pass) -> Record:
        facts = {"of": source.size, "where": source.facts["where"], "padded": source.facts.get("padded", 0)}
        facts["by_accelerate"] = source.facts.get("sharded") == ["BatchSamplerShard"]
        return facts | {"batches": 0, "with_dropout": 0, "with_statistics": 0}

    def describe(self) -> list[Record]:
        found = [record for size, record in self._by_size.items() if size not in self.training]
        counted = self.gathers == {"gather"}
        return [record | {"padded": 0} if record["by_accelerate"] and not counted else record for record in found]


def _keeps_statistics(call: Call) -> bool:
    module = call.model.module()
    norms = (each for each in (module.modules() if module is not None else ()) if isinstance(each, _BatchNorm))
    return any(norm.track_running_stats for norm in norms)
