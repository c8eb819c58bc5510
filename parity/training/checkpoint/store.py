"""Checkpoint folders on disk: write one atomically, verify one, list and prune them. Needs no torch."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError

from parity.errors import RunFailed, UsageError
from parity.storage import atomically, file_digest, remove

VERSION = 2
STATE, WEIGHTS, OPTIMIZER = "state.json", "model.safetensors", "optimizer.safetensors"
BUFFERS = "buffers.safetensors"
_FILES = {1: (WEIGHTS, OPTIMIZER), 2: (WEIGHTS, OPTIMIZER, BUFFERS)}
_FORMAT = "parity-checkpoint"


class Damaged(UsageError):
    """A checkpoint is incomplete, or changed since it was written."""


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """By update, oldest first."""
    found = (path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name) and path.is_dir())
    return dict(sorted((int(path.name[5:]), path) for path in found))


def _checksum(state: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(state, sort_keys=True).encode())


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write(folder: Path, update: int, state: dict[str, Any], write_tensors: Callable[[Path], None], keep: int) -> None:
    """Add a checkpoint to `folder`, and only then delete all but the newest `keep`."""
    target = folder / f"step-{update:08d}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for abandoned in folder.glob(".step-*.partial"):
            remove(abandoned)
        with atomically(target) as scratch:
            scratch.mkdir()
            write_tensors(scratch)
            files = {name: file_digest(scratch / name) for name in _FILES[VERSION]}
            state = json.loads(json.dumps({"format": _FORMAT, "version": VERSION, **state, "files": files}))
            (scratch / STATE).write_text(json.dumps(state | {"checksum": _checksum(state)}))
            for path in (*scratch.iterdir(), scratch):
                _sync(path)
        _sync(folder)
    except (OSError, SafetensorError) as error:
        raise RunFailed(f"cannot save the checkpoint {target}: {error}. The earlier checkpoints are kept.") from None
    for old in [path for step, path in list_checkpoints(folder).items() if step <= update][:-keep]:
        # Renamed first, so that a kill cannot leave half a checkpoint under a checkpoint's name.
        remove(old.rename(old.with_name(f".{old.name}.partial")))


def read_state(folder: Path, verify: bool = True) -> dict[str, Any]:
    try:
        state = json.loads((folder / STATE).read_text())
        if state["format"] != _FORMAT:
            raise Damaged(f"{folder} is not a Parity checkpoint")
        if state["version"] > VERSION:
            raise UsageError(
                f"{folder} has checkpoint format {state['version']}, which is newer than {VERSION}. Upgrade Parity."
            )
        if state.pop("checksum") != _checksum(state):
            raise Damaged(f"{folder} is damaged: {STATE} does not match its checksum")
        for name in _FILES[state["version"]] if verify else ():
            if file_digest(folder / name) != state["files"][name]:
                raise Damaged(f"{folder} is damaged: {name} does not match its checksum")
    except UsageError:
        raise
    except OSError as error:
        raise Damaged(f"{folder} is damaged: {Path(error.filename).name}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise Damaged(f"{folder} is damaged: {STATE} cannot be read") from None
    return state
