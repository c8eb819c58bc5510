"""Staged as `sitecustomize.py`: installs the recorder in any process that imports torch."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .config import RecordConfig


def _import_xxhash(config: RecordConfig) -> None:
    """The environment's own if it has one, else a build for this interpreter, kept in Parity's cache."""
    if importlib.util.find_spec("xxhash"):
        return
    import sysconfig

    folder = os.path.join(config.libraries, str(sysconfig.get_config_var("EXT_SUFFIX")).strip("."))
    was_there = os.path.isdir(folder)
    try:
        _import_from(folder)
    except Exception:  # There is none yet, or it is damaged.
        import contextlib
        import shutil
        import subprocess

        if was_there:  # One that has come since is another rank's, and in use.
            shutil.rmtree(folder, ignore_errors=True)
        scratch = f"{folder}.{os.getpid()}"
        command = [*config.installer, "--quiet", "--python", sys.executable, "--target", scratch, "xxhash"]
        subprocess.run(command, check=True, env={**os.environ, "PARITY_RECORD": ""}, stdout=subprocess.DEVNULL)
        with contextlib.suppress(OSError):  # Another rank got there first.
            os.rename(scratch, folder)
        _import_from(folder)


def _import_from(folder: str) -> None:
    sys.path.append(folder)
    sys.path_importer_cache.pop(folder, None)
    try:
        importlib.import_module("xxhash")
    finally:
        sys.path.remove(folder)


def _install(config: RecordConfig) -> None:
    try:
        _import_xxhash(config)
        importlib.import_module("_parity.record.stopwatch" if config.timing else "_parity.record.hooks").install(config)
    except Exception as error:
        message = f"error: Parity's recorder cannot start in {sys.executable}: {error!r}"
        if not config.transparent:  # Training on unrecorded would only waste the user's time.
            raise SystemExit(message) from error
        print(message, file=sys.stderr)


def _begin() -> None:
    try:
        with open(os.environ["PARITY_RECORD"]) as file:
            config = importlib.import_module("_parity.record.config").RecordConfig.from_json(file.read())
    except FileNotFoundError:  # A process that has outlived the recording.
        return
    if config.files:
        importlib.import_module("_parity.record.files").install(config.files)
    when_imported = importlib.import_module("_parity.record.imports").when_imported
    when_imported("torch", lambda torch: _install(config))
    when_imported("ray", lambda ray: importlib.import_module("_parity.record.ray").ask_before_killing(ray, config.ray))


def _run_the_shadowed_sitecustomize() -> None:
    # Python runs only the first sitecustomize on its path, and the environment may rely on its own.
    others = [entry for entry in sys.path if not os.path.isdir(os.path.join(entry or ".", "_parity"))]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        sys.modules["_parity_boot"] = sys.modules["sitecustomize"]
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    if os.environ.get("PARITY_RECORD"):
        _begin()
    _run_the_shadowed_sitecustomize()
