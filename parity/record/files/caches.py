"""Gives each start its own cache for the `datasets` library, whose keys miss a change in an imported module."""

from __future__ import annotations

import glob
import hashlib
import os
from typing import Any

from ..config import FilesConfig
from ..guard import Arguments, Guard, Hook
from ..imports import when_imported


def attach(guard: Guard, config: FilesConfig) -> None:
    folder, shared = os.path.join(config.scratch, "datasets"), tuple(config.shared)

    def is_shared(path: Any) -> bool:
        return any(f"{os.path.realpath(path)}{os.sep}".startswith(f"{each}{os.sep}") for each in shared)

    def own(path: str) -> str:
        """The same on every rank, so that one can prepare the data while the others wait."""
        if path.startswith(folder) or is_shared(path):
            return path
        parent, name = os.path.split(os.path.abspath(path))
        parent = os.path.join(folder, hashlib.sha256(os.fsencode(parent)).hexdigest()[:16])
        os.makedirs(parent, exist_ok=True)
        return os.path.join(parent, name)

    def attach_datasets(module: Any) -> None:
        def cache_path(*args: Any, **kwargs: Any) -> Hook:
            return own((yield))

        def mapped(*args: Any, **kwargs: Any) -> Hook:
            """A cache file that the script names is written as usual if it is new, and otherwise not trusted."""
            named = kwargs.get("cache_file_name")
            if named and glob.glob("*".join(map(glob.escape, os.path.splitext(named)))):
                yield Arguments(args, {**kwargs, "cache_file_name": own(os.fspath(named))})

        def generated(*args: Any, **kwargs: Any) -> Hook:
            if len(args) < 3 and not is_shared(kwargs.get("cache_dir") or module.config.HF_DATASETS_CACHE):
                yield Arguments(args, {**kwargs, "cache_dir": folder})

        guard.wrap(module.Dataset, "_get_cache_file_path", cache_path)
        guard.wrap(module.Dataset, "map", mapped)
        module.Dataset.from_generator = staticmethod(guard.wrapper(module.Dataset.from_generator, generated))

    def if_hugging_faces(module: Any) -> None:
        """Many projects have a `datasets` of their own."""
        if hasattr(getattr(module, "Dataset", None), "_get_cache_file_path"):
            guard.run(attach_datasets, module)

    when_imported("datasets", if_hugging_faces)
