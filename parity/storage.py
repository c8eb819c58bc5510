"""Where Parity keeps things on disk, and how it writes them so that a crash leaves nothing half-made."""

import json
import math
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import xxhash

from parity.errors import UsageError

CLAIM = ".parity"


CACHES = ("downloads", "environments", "libraries", "prepared", "recorder", "written")
"""Parity's own folders in its cache. Anything else there may be the user's."""


def cache_folder(kind: str) -> Path:
    assert kind in CACHES
    root = os.environ.get("PARITY_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "parity")
    folder = Path(root, kind).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the cache {folder}: {error.strerror}. Set PARITY_CACHE to a folder.") from None
    return folder


def file_digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            digest.update(chunk)
    return digest.hexdigest()


def text_digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _follow_the_umask(folder: Path) -> None:
    """safetensors writes files that only their owner can read. The folder was made under the umask, and so shows it."""
    for file in folder.rglob("*.safetensors"):
        file.chmod(file.parent.stat().st_mode & 0o666)


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`; the file or folder made there takes its place only once it is whole."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    earlier = scratch.with_suffix(".old.partial")
    try:
        yield scratch
        _follow_the_umask(scratch)
        if scratch.is_dir() and path.is_dir():
            path.rename(earlier)
        scratch.replace(path)
    finally:
        remove(scratch)
        remove(earlier)


@contextmanager
def cached(folder: Path) -> Iterator[Path | None]:
    """Yield an empty folder to fill if `folder` is not built yet, else None. One process builds; the others wait."""
    if folder.is_dir():
        yield None
        return
    from filelock import FileLock

    with FileLock(f"{folder}.lock"):
        if folder.is_dir():
            yield None
            return
        for abandoned in folder.parent.glob(f".{folder.name}.*.partial"):
            remove(abandoned)
        with atomically(folder) as scratch:
            scratch.mkdir()
            yield scratch


def refuse_used(out: Path | None) -> None:
    if out is not None and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"--out {out} exists and is not an empty folder. Name another, or remove it first.")


def new_run_folder(out: Path | None, verb: str) -> Path:
    """Claim `out`, or the next free `runs/VERB-N`. Two runs never get the same folder."""
    refuse_used(out)
    for folder in [out] if out else (Path("runs", f"{verb}-{n}") for n in count(1)):
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(
                f"cannot make the run folder {folder}: {error.strerror}. Name another with --out."
            ) from None
        try:
            folder.mkdir(exist_ok=out is not None)
            (folder / CLAIM).touch(exist_ok=False)
        except FileExistsError:
            continue
        except OSError as error:
            raise UsageError(f"cannot write in {folder}: {error.strerror}. Name another with --out.") from None
        return folder.absolute()
    raise UsageError(f"--out {out} is in use by another run. Name another.")


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: Any) -> str:
    """Strict JSON, which has no NaN or infinity: those become strings."""
    return json.dumps(_finite(value), indent=2, allow_nan=False)
