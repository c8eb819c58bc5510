"""What a loader's own settings promise of a pass over it."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any

import torch

from ...trace.format import Record
from .. import context

_WRAPPERS = {"BatchSampler": "sampler", "BatchSamplerShard": "batch_sampler"}
_EACH_ONCE = ("SequentialSampler", "RandomSampler", "SeedableRandomSampler", "DistributedSampler")
_SHARDING = ("BatchSamplerShard", "DistributedSampler")


def _name(sampler: Any) -> str:
    """Many projects have a sampler of their own under one of these names."""
    return type(sampler).__name__ if type(sampler).__module__.startswith(("torch.", "accelerate.")) else ""


def _chain(loader: Any) -> list[Any]:
    chain = [loader.batch_sampler]
    while inner := _WRAPPERS.get(_name(chain[-1])):
        chain.append(getattr(chain[-1], inner))
    return chain


def _settings(loader: Any, chain: list[Any]) -> Record:
    last = chain[-1] if chain[-1] is not None else loader.sampler
    generator, collate = getattr(last, "generator", None), loader.collate_fn
    seed = generator.initial_seed() if isinstance(generator, torch.Generator) else getattr(last, "seed", None)
    found = {
        "sampler": " in ".join(type(each).__name__ for each in [last, *chain[-2::-1]] if _name(each) != "BatchSampler"),
        "batch_size": next((each.batch_size for each in chain if hasattr(each, "batch_size")), None),
        "drop_last": any(getattr(each, "drop_last", False) for each in chain),
        "seed": seed,
        **{name: getattr(last, name, None) for name in ("shuffle", "epoch", "replacement", "num_replicas")},
        "collate_fn": getattr(collate, "__name__", type(collate).__name__),
        "num_workers": loader.num_workers,
    }
    return {name: value for name, value in found.items() if isinstance(value, (bool, int, str))}


def describe_pass(loader: Any, size: int | None) -> Record:
    """A sampler of the user's own may skip or repeat on purpose, so only torch's and Accelerate's promise anything."""
    record: Record = {"where": context.where(), "workers": loader.num_workers}
    chain = _chain(loader)
    record["settings"] = _settings(loader, chain)
    names, last = list(map(_name, chain)), chain[-1]
    if size is None or names[-1] not in _EACH_ONCE or getattr(last, "replacement", False):
        return record
    source = getattr(last, "data_source", getattr(last, "dataset", ()))
    if not isinstance(source, Sized) or len(source) != size or getattr(last, "_num_samples", None) is not None:
        return record
    sharded = [name for name in names if name in _SHARDING]
    padded = last.total_size - size if sharded == ["DistributedSampler"] else 0
    if sharded == ["BatchSamplerShard"] and chain[0].even_batches and not chain[0].drop_last:
        padded = -size % (chain[0].batch_size * (1 if chain[0].split_batches else chain[0].num_processes))
    return record | {"batches": len(chain[0]), "sharded": sharded, "padded": max(0, padded)}
