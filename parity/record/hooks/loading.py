"""DataLoaders: their passes, their samplers' indices and their batches."""

from __future__ import annotations

import os
from threading import get_ident
from typing import Any

from torch.utils.data import get_worker_info
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ...trace.format import Record
from ..guard import Guard, Hook
from ..observe import noise
from ..recorder import Recorder


def _watch_workers(settings: Record) -> None:
    """Under a guard of its own, since the recorder's is off in a worker."""
    told: set[int] = set()

    def fetch(fetcher: Any, indices: Any) -> Hook:
        if get_worker_info() is not None and os.getpid() not in told:
            told.add(os.getpid())
            before = noise.generators(fetcher)
            yield
            noise.tell_parent(settings, fetcher, indices, before)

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

    _watch_workers(recorder.settings)
    guard.wrap(_BaseDataLoaderIter, "__init__", begin_pass)
    guard.wrap(_BaseDataLoaderIter, "_reset", begin_pass)
    guard.wrap(_BaseDataLoaderIter, "_next_index", next_index)
    guard.wrap(_BaseDataLoaderIter, "__next__", next_batch)
