"""Libraries that carry something from one start to the next: the cache of `datasets`, and experiment trackers."""

from __future__ import annotations

import functools
import glob
import hashlib
import inspect
import os
from typing import Any, Callable

from ..config import FilesConfig
from ..guard import Arguments, Guard, Hook
from ..imports import when_imported
from .shadow import within


def use_own_cache(guard: Guard, config: FilesConfig) -> None:
    """For the `datasets` library, whose keys miss a change in an imported module."""
    folder = os.path.join(config.scratch, "datasets")

    def is_shared(path: Any) -> bool:
        return within(os.path.realpath(path), *config.shared)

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


class _MlflowStore:
    """Writes go to a store that is thrown away. What the script looks up and is not there comes from the real one."""

    def __init__(self, own: Any, real: Callable[[], Any]) -> None:
        self._own, self._real = own, functools.lru_cache(None)(real)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._own, name)
        return functools.partial(self._call, name) if inspect.ismethod(found) else found

    def _ask_own(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """None for what it does not hold, so a write to a real run that the script has resumed is dropped."""
        try:
            return getattr(self._own, name)(*args, **kwargs)
        except Exception as error:
            if getattr(error, "error_code", None) != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name in ("create_run", "create_logged_model"):
            number = kwargs.get("experiment_id", args[0] if args else None)
            if number is not None and not self._ask_own("get_experiment", str(number)):
                self._own._create_experiment_with_id(f"experiment-{number}", str(number), None, None)
        answer = self._ask_own(name, *args, **kwargs)
        if not answer and name.startswith(("get_", "search_")):
            return getattr(self._real(), name)(*args, **kwargs)
        return answer

    def holds(self, run_id: str) -> bool:
        return self._ask_own("get_run", run_id) is not None


def _isolate_mlflow(guard: Guard, scratch: str) -> None:
    def attach_stores(module: Any) -> None:
        original = module._get_store

        def get_store(*args: Any, **kwargs: Any) -> _MlflowStore:
            return _MlflowStore(original(f"file://{scratch}/mlflow"), lambda: original(*args, **kwargs))

        module._get_store = get_store

    def attach_client(module: Any) -> None:
        """Artifacts go past the store, straight to the place that their run names."""

        def log(original: Any, client: Any, run_id: str, *args: Any, **kwargs: Any) -> Any:
            return original(client, run_id, *args, **kwargs) if client.store.holds(run_id) else None

        def replace(name: str) -> None:
            original = getattr(module.TrackingServiceClient, name)
            setattr(module.TrackingServiceClient, name, lambda *args, **kwargs: log(original, *args, **kwargs))

        replace("log_artifact")
        replace("log_artifacts")

    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    for service in ("_tracking_service", "_model_registry"):
        when_imported(f"mlflow.tracking.{service}.utils", functools.partial(guard.run, attach_stores))
    when_imported("mlflow.tracking._tracking_service.client", functools.partial(guard.run, attach_client))


def _disable_wandb(guard: Guard, wandb: Any) -> None:
    def init(*args: Any, **kwargs: Any) -> Hook:
        run = yield Arguments(args, {**kwargs, "mode": "disabled"})
        # A disabled run calls its entity and its project "dummy", unless it was told them.
        place = {key: name for key in ("entity", "project") if (name := getattr(run, key)) not in (None, "", "dummy")}

        def use_artifact(artifact_or_name: Any, type: str | None = None, *args: Any, **kwargs: Any) -> Any:
            """A disabled run's own gives None. This one fetches the artifact, and records no use of it."""
            is_name = isinstance(artifact_or_name, str)
            return wandb.Api(place).artifact(artifact_or_name, type) if is_name else artifact_or_name

        def use_model(name: str) -> Any:
            artifact = use_artifact(name)
            folder, files = artifact.download(), list(artifact.manifest.entries)
            return os.path.join(folder, files[0]) if len(files) == 1 else folder

        for owner in (run, wandb):
            owner.use_artifact, owner.use_model = use_artifact, use_model

    guard.wrap(wandb, "init", init)


def silence_trackers(guard: Guard, scratch: str) -> None:
    """An isolated start makes no run in them, even where the script names the mode or the server in its code."""

    def event_writer(writer: Any, logdir: Any, *args: Any, **kwargs: Any) -> Hook:
        yield Arguments((writer, os.path.join(scratch, "tensorboard"), *args), kwargs)

    def attach_tensorboard(module: Any) -> None:
        guard.wrap(getattr(module, "EventFileWriter", None), "__init__", event_writer)

    for package in ("tensorboard.summary.writer", "tensorboardX"):
        when_imported(f"{package}.event_file_writer", functools.partial(guard.run, attach_tensorboard))
    os.environ["WANDB_MODE"] = "disabled"
    when_imported("wandb", functools.partial(guard.run, _disable_wandb, guard))
    _isolate_mlflow(guard, scratch)
