"""DataLoaders: their passes, their samplers' indices and their batches."""

from __future__ import annotations

import functools
import os
from collections import Counter
from threading import get_ident
from typing import Any

from torch.utils.data import get_worker_info
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..config import RecordConfig
from ..guard import Guard, Hook
from ..imports import when_imported
from ..observe import noise
from ..recorder import Recorder

_MOST_PASSES = 8


def _watch_draws(config: RecordConfig) -> None:
    """Under a guard of its own, since the recorder's is off in a worker."""
    passes: Counter[int] = Counter()

    def fetch(fetcher: Any, indices: Any) -> Hook:
        if passes[os.getpid()] < _MOST_PASSES and not hasattr(fetcher, "_parity_seen"):
            passes[os.getpid()], fetcher._parity_seen = passes[os.getpid()] + 1, True
            before = noise.generators(fetcher)
            yield
            noise.note_draws(config, fetcher, indices, before, get_worker_info() is not None)

    Guard(lambda error: None).wrap(_MapDatasetFetcher, "fetch", fetch)


def attach(guard: Guard, recorder: Recorder) -> None:
    loading = recorder.threads.loading

    def begin_pass(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> Hook:
        yield
        iterator._parity_pass = recorder.loaders.begin(iterator, loader)

    def next_index(iterator: Any) -> Hook:
        indices = yield
        if source := getattr(iterator, "_parity_pass", None):
            source.asked.append(indices)

    def next_batch(iterator: Any) -> Hook:
        source = getattr(iterator, "_parity_pass", None)
        if source is None or get_ident() in loading:
            return None
        if source.cut:
            end = recorder.finish.next_batch(source)
            recorder.due_to_stop = recorder.finish.gave_up
            yield end
            return None
        recorder.loaders.advance(source)
        loading.add(get_ident())
        try:
            value = yield
        finally:
            loading.discard(get_ident())
        return recorder.fetched(source, iterator, value)

    def watch_gathering(module: Any) -> None:
        for name in ("gather", "gather_for_metrics"):
            guard.wrap(module.Accelerator, name, functools.partial(gathering, name))

    def gathering(name: str, /, *args: Any, **kwargs: Any) -> Hook:
        recorder.passes.loaders.gathers.add(name)
        yield

    when_imported("accelerate.accelerator", lambda module: guard.run(watch_gathering, module))
    _watch_draws(recorder.config)
    guard.wrap(_BaseDataLoaderIter, "__init__", begin_pass)
    guard.wrap(_BaseDataLoaderIter, "_reset", begin_pass)
    guard.wrap(_BaseDataLoaderIter, "_next_index", next_index)
    guard.wrap(_BaseDataLoaderIter, "__next__", next_batch)
