"""The files under a working directory, to see changes that no Python process of the script made."""

import contextlib
import os
from collections import deque
from collections.abc import Iterable
from pathlib import Path

import psutil

from parity.storage import CLAIM

Stamp = tuple[int, int]
_MAX_ENTRIES = 100_000
_PASSED_OVER = {"__pycache__", "node_modules", "site-packages"}
_NOT_THE_SCRIPTS = {CLAIM, "pyvenv.cfg"}
"""A folder that holds one of these is a run folder of ours, or an environment."""


def stamp(path: str) -> Stamp | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_mtime_ns, found.st_size


def survey(root: Path, ignored: Iterable[str]) -> dict[str, Stamp | None]:
    """The shallowest first, up to a limit. A folder has no stamp. Hidden entries are passed over."""
    found: dict[str, Stamp | None] = {}
    waiting, ignored = deque([os.path.realpath(root)]), set(ignored)
    while waiting and len(found) < _MAX_ENTRIES:
        with contextlib.suppress(OSError), os.scandir(waiting.popleft()) as listing:
            entries = [entry for entry, _ in zip(listing, range(_MAX_ENTRIES), strict=False)]
            if len(entries) == _MAX_ENTRIES or (found and _NOT_THE_SCRIPTS.intersection(e.name for e in entries)):
                continue
            for entry in sorted(entries, key=lambda entry: entry.name):
                if entry.name.startswith(".") or entry.name in _PASSED_OVER or entry.path in ignored:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    found[entry.path] = None
                    waiting.append(entry.path)
                elif entry.is_file(follow_symlinks=False):
                    found[entry.path] = stamp(entry.path)
    return found


def open_for_writing(processes: Iterable[psutil.Process]) -> set[str]:
    paths: set[str] = set()
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            paths.update(file.path for file in process.open_files() if getattr(file, "mode", "r") != "r")
    return paths
