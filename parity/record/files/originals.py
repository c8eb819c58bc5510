"""Keeps a file as it is, before a start of ours changes it, so that the launcher can put it back."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import stat
from typing import Any


def _hard_link(path: str, kept: str) -> bool:
    try:
        os.link(path, kept)
    except OSError:
        return False
    return True


def _describe(path: str, kept: str, link: bool) -> dict[str, Any]:
    try:
        found = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return {"was": "absent"}
    if stat.S_ISLNK(found.st_mode):
        return {"was": "link", "target": os.readlink(path)}
    if not stat.S_ISREG(found.st_mode):
        return {"was": "folder", "mode": found.st_mode} if stat.S_ISDIR(found.st_mode) else {"was": "special"}
    with contextlib.suppress(FileNotFoundError):
        os.remove(kept)
    if not (link and _hard_link(path, kept)):
        shutil.copy2(path, kept)
    return {"was": "file", "mode": found.st_mode, "stamp": [found.st_mtime_ns, found.st_size, found.st_ino]}


def keep(folder: str, path: str, link: bool = False) -> None:
    """The first call for a path counts. A hard `link` costs nothing, and is enough if the file is only removed."""
    entry = os.path.join(folder, hashlib.sha256(os.fsencode(path)).hexdigest()[:32])
    with open(os.path.join(folder, "lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if os.path.exists(f"{entry}.json"):
            if not link and os.path.exists(entry) and os.path.exists(path) and os.path.samefile(entry, path):
                shutil.copy2(path, f"{entry}.new")
                os.replace(f"{entry}.new", entry)
            return
        description = _describe(path, entry, link)
        with open(f"{entry}.new", "w") as file:
            json.dump({"path": path, **description}, file)
        os.replace(f"{entry}.new", f"{entry}.json")


def keep_tree(folder: str, path: str, link: bool) -> None:
    keep(folder, path, link)
    for parent, folders, files in () if os.path.islink(path) else os.walk(path):
        for name in (*folders, *files):
            keep(folder, os.path.join(parent, name), link)
