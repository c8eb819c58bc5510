"""The batches that DataLoaders give out, what their settings say of a pass, and which batch a forward pass is using.

Frameworks fetch ahead by different amounts, so a batch belongs to the pass that uses it, not to when it came.
"""

from __future__ import annotations

import functools
import operator
import struct
import weakref
from collections import deque
from collections.abc import Sized
from typing import Any

import torch

from ...trace.format import MASK, Record, hexed, pack_digests
from .. import context
from ..digest.fields import FieldDigest, leaves, listed, strided
from ..digest.tensors import Later, memory_of, of_text
from ..digest.transfers import later

_WRAPPERS = {"BatchSampler": "sampler", "BatchSamplerShard": "batch_sampler"}
_EACH_ONCE = ("SequentialSampler", "RandomSampler", "SeedableRandomSampler", "DistributedSampler")
_SHARDING = ("BatchSamplerShard", "DistributedSampler")
_MAX_WAITING = 1024
_IGNORED, _LEAST_FOR_A_SPREAD = -100, 8
_IGNORED_BYTES = struct.pack("q", _IGNORED)
"""Most fields hold none, and bytes are searched far sooner than torch is called."""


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


def _loader_info(loader: Any, size: int | None) -> Record:
    """A sampler of the user's own may skip or repeat on purpose, so only torch's and Accelerate's are relied on."""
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


def example_digests(fields: list[FieldDigest], indices: list[int] | None) -> list[int]:
    """One digest for each example, over all the fields that have a row for each."""
    count = len(indices) if indices else next((len(field.rows) for field in fields if not field.scalar), 0)
    columns = [field.rows for field in fields if len(field.rows) == count]
    if indices and columns and len(max(fields, key=lambda field: field.elements).rows) != count:
        # Packed or sequence-first inputs leave only labels, which cannot tell examples apart.
        columns.append(list(map(of_text, indices)))
    return [sum(rows) & MASK for rows in zip(*columns)]


def _numbers(indices: Any) -> list[int] | None:
    try:
        return [operator.index(index) for index in indices]
    except TypeError:  # An iterable data set has no indices, and an unbatched loader has no list of them.
        return None


def _spread(field: torch.Tensor) -> list[float]:
    return [float(f"{x:.3g}") for x in torch.std_mean(field.float())[::-1]]


def _spreads(fields: list[tuple[str, torch.Tensor]]) -> dict[str, Later[list[float]]]:
    """The mean and deviation of each field that is large enough to give no value away, to three digits."""
    large = [(name, each) for name, each in fields[:8] if each.numel() >= _LEAST_FOR_A_SPREAD and not each.is_complex()]
    return {name: later(each, _spread) for name, each in large}


def _count_ignored(field: torch.Tensor) -> int:
    return int((field == _IGNORED).sum()) if _IGNORED_BYTES in bytes(memory_of(field)) else 0


class FetchedBatch:
    def __init__(self, source: LoaderPass, value: Any, indices: list[int] | None, replay: Record, labels: bool) -> None:
        self.key, self.size, self.indices, self.replay = source.key, source.size, indices, replay
        self.source, self.opens = source, not source.position
        found = strided(leaves(value))
        self.fields = [FieldDigest(name, tensor) for name, tensor in found]
        self._ignored = {name: later(tensor, _count_ignored) for name, tensor in found if tensor.dtype == torch.int64}
        self._spreads = _spreads(found) if self.opens else {}
        if labels:
            classes = [field.rows for field in self.fields if not field.floating and field.elements == len(field.rows)]
            self.replay = {**replay, "labels": list(map(pack_digests, classes[:4]))}

    @functools.cached_property
    def examples(self) -> list[int]:
        return example_digests(self.fields, self.indices)

    def describe(self) -> Record:
        record: Record = {
            "examples": len(self.indices or self.examples),
            "of": self.size,
            "fields": listed(self.fields),
        }
        if self.indices is not None:
            record["indices"] = hexed(of_text(self.indices))
        detail: Record = {"key": self.key, "indices": self.indices, "examples": pack_digests(self.examples)}
        if ignored := {name: count() for name, count in self._ignored.items() if count()}:
            detail["ignored"] = ignored
        if self.opens:
            detail.update(opens=self.source.facts, spreads={name: each() for name, each in self._spreads.items()})
        return record | {"detail": detail | self.replay}


class LoaderPass:
    """One iteration over a loader."""

    def __init__(self, number: int, iterator: Any, loader: Any) -> None:
        self.number, self.position, self.iterator = number, 0, weakref.ref(iterator)
        self.size = None
        if hasattr(loader.dataset, "__len__") and getattr(loader, "_dataset_kind", 0) == 0:
            self.size = len(loader.dataset)
        self.facts = _loader_info(loader, self.size)
        self.asked: deque[Any] = deque()
        """Indices that the sampler has given and the loader has yet to deliver."""
        self.waiting: deque[FetchedBatch] = deque(maxlen=_MAX_WAITING)
        self.advanced = self.cut = False

    @property
    def key(self) -> str:
        return f"{self.number}-{self.position}"

    def next_indices(self) -> list[int] | None:
        return _numbers(self.asked.popleft()) if self.asked else None

    def take(self, inputs: set[int], only_matching: bool) -> FetchedBatch | None:
        matches = [sum(field.digest in inputs for field in batch.fields) for batch in self.waiting]
        if not matches or (only_matching and not max(matches)):
            return None
        for _ in range(matches.index(max(matches))):  # The script passed over these.
            self.waiting.popleft()
        return self.waiting.popleft()


class Loaders:
    def __init__(self) -> None:
        self.count = 0
        self.recent: deque[LoaderPass] = deque(maxlen=8)

    def begin(self, iterator: Any, loader: Any) -> LoaderPass:
        self.count += 1
        return LoaderPass(self.count, iterator, loader)

    def advance(self, source: LoaderPass) -> None:
        source.advanced = True
        if source in self.recent:
            self.recent.remove(source)
        self.recent.append(source)

    def taking(self, inputs: list[FieldDigest]) -> Later[list[FetchedBatch]]:
        """The batches behind a call that is being made with these inputs. Ask once, and in the order of the calls."""
        last = self.recent[-1] if self.recent else None
        # An iterator that is gone was a peek at the data, unless it is the very last one used.
        due = [each for each in self.recent if each.advanced and (each.iterator() is not None or each is last)]
        for source in self.recent:
            source.advanced = False

        def take() -> list[FetchedBatch]:
            digests = {field.digest for field in inputs}
            batches = [source.take(digests, only_matching=False) for source in due]
            if last and not any(batches):
                batches.append(last.take(digests, only_matching=True))
            return [batch for batch in batches if batch]

        return take
