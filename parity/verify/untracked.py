"""Gives a copy of a commit the files that git does not track, with as few links to the user's own as may be."""

import os
import shutil
from collections import deque
from contextlib import suppress
from itertools import islice
from pathlib import Path

from parity.storage import CLAIM

_MAX_ENTRIES, _MAX_BYTES, _LARGE_FILE = 20_000, 1 << 30, 64 << 20
_NO_OUTPUTS = {CLAIM, "pyvenv.cfg", "conda-meta", ".git"}
"""A folder that holds one of these is a run folder, an environment or another repository."""


def mirror(root: Path, names: list[str], tree: Path) -> None:
    """Folders are made anew and small files copied, the shallowest first. The rest, such as a data set, is linked."""
    waiting, entries, size = deque(Path(name) for name in names), _MAX_ENTRIES, _MAX_BYTES
    while waiting:
        name = waiting.popleft()
        source, target = root / name, tree / name
        if source.name == "__pycache__" or target.parent.resolve() != target.parent:  # It would land elsewhere.
            continue
        if target.is_symlink() or (target.exists() and not (target.is_dir() and source.is_dir())):
            continue
        with suppress(FileExistsError, NotADirectoryError, FileNotFoundError, PermissionError):
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.is_symlink():
                aim = source.resolve()
                target.symlink_to(tree / aim.relative_to(root) if aim.is_relative_to(root) else aim)
            elif source.is_dir():
                inside = [path.name for path in islice(source.iterdir(), None if target.exists() else entries + 1)]
                if not target.exists() and (len(inside) > entries or _NO_OUTPUTS.intersection(inside)):
                    target.symlink_to(source)
                    continue
                target.mkdir(exist_ok=True)
                entries = max(0, entries - len(inside))
                waiting += [name / inner for inner in inside]
            # A linked script would look for its modules beside its original.
            elif source.is_file() and (
                source.suffix in (".py", ".sh") or os.path.getsize(source) <= min(size, _LARGE_FILE)
            ):
                size -= os.path.getsize(shutil.copy2(source, target))
            else:
                target.symlink_to(source)
