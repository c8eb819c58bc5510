"""Keeps a rerun out of the user's experiment trackers, even where the script names them in its code."""

from __future__ import annotations

import functools
import os
from typing import Any

from ..guard import Arguments, Guard, Hook
from ..imports import when_imported


def attach(guard: Guard, scratch: str) -> None:
    store = f"file://{scratch}/mlflow"

    def wandb_init(*args: Any, **kwargs: Any) -> Hook:
        yield Arguments(args, {**kwargs, "mode": "disabled"})

    def event_writer(writer: Any, logdir: Any, *args: Any, **kwargs: Any) -> Hook:
        yield Arguments((writer, os.path.join(scratch, "tensorboard"), *args), kwargs)

    def mlflow_store(*args: Any, **kwargs: Any) -> Hook:
        yield
        return store

    hooks = (
        ("wandb", "", "init", wandb_init),
        ("tensorboard.summary.writer.event_file_writer", "EventFileWriter", "__init__", event_writer),
        ("tensorboardX.event_file_writer", "EventFileWriter", "__init__", event_writer),
        ("mlflow.tracking._tracking_service.utils", "", "_resolve_tracking_uri", mlflow_store),
        ("mlflow.tracking._tracking_service.utils", "", "get_tracking_uri", mlflow_store),
    )

    def wrap(owner: str, name: str, hook: Any, module: Any) -> None:
        guard.wrap(getattr(module, owner, None) if owner else module, name, hook)

    os.environ.update(WANDB_MODE="disabled", MLFLOW_ALLOW_FILE_STORE="true", MLFLOW_TRACKING_URI=store)
    for module, *what in hooks:
        when_imported(module, functools.partial(guard.run, wrap, *what))
