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
from ..observe.randomness import generators, note_draws
from ..recorder import Recorder
from ..torch_guard import TorchGuard

_MOST_PASSES = 8


def _watch_draws(config: RecordConfig) -> None:
    """Under a guard of its own, since the recorder's is off in a worker."""
    passes: Counter[int] = Counter()

    def fetch(fetcher: Any, indices: Any) -> Hook:
        if passes[os.getpid()] < _MOST_PASSES and not hasattr(fetcher, "_parity_seen"):
            passes[os.getpid()], fetcher._parity_seen = passes[os.getpid()] + 1, True
            before = generators(fetcher)
            yield
            note_draws(config, fetcher, indices, before, get_worker_info() is not None)

    Guard(lambda error: None).wrap(_MapDatasetFetcher, "fetch", fetch)


def watch_loaders(guard: TorchGuard, recorder: Recorder) -> None:
    loading = recorder.threads.loading

    def begin_pass(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> Hook:
        yield
        iterator._parity_pass = recorder.loaders.begin(iterator, loader)

    def next_index(iterator: Any) -> Hook:
        indices = yield
        if source := getattr(iterator, "_parity_pass", None):
            # Workers are asked for several batches ahead, and deliver them in this order.
            source.asked.append(indices)

    def next_batch(iterator: Any) -> Hook:
        source = getattr(iterator, "_parity_pass", None)
        # A data set may read from a loader of its own, whose batches are none of the script's.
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

    def gathering(name: str, /, *args: Any, **kwargs: Any) -> Hook:
        recorder.passes.loaders.gathers.add(name)
        yield

    for name in ("gather", "gather_for_metrics"):
        guard.wrap_when_imported("accelerate.accelerator", f"Accelerator.{name}", functools.partial(gathering, name))
    _watch_draws(recorder.config)
    guard.wrap(_BaseDataLoaderIter, "__init__", begin_pass)
    # With persistent workers, a new pass uses the old iterator.
    guard.wrap(_BaseDataLoaderIter, "_reset", begin_pass)
    guard.wrap(_BaseDataLoaderIter, "_next_index", next_index)
    guard.wrap(_BaseDataLoaderIter, "__next__", next_batch)
