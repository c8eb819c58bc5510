"""Puts back what a start of ours has changed. `python -m` runs it on a scratch folder, if Parity has been killed."""

import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from parity.errors import RunFailed
from parity.storage import remove

ORIGINALS = "originals"


def _unchanged(path: Path, entry: dict[str, Any]) -> bool:
    if entry["was"] == "absent":
        return not os.path.lexists(path)
    if entry["was"] == "link":
        return path.is_symlink() and os.readlink(path) == entry["target"]
    if entry["was"] != "file":
        return entry["was"] == "special" or path.is_dir()
    found = path.lstat() if os.path.lexists(path) else None
    return found is not None and [found.st_mtime_ns, found.st_size, found.st_ino] == entry["stamp"]


def _put_back(path: Path, entry: dict[str, Any], kept: Path) -> None:
    if entry["was"] == "file" and path.is_file() and not path.is_symlink() and path.stat().st_ino == entry["stamp"][2]:
        if path.samefile(kept):
            raise OSError(0, "it was too large to copy, and a program other than Python wrote over it")
        shutil.copy2(kept, path)  # In place, so that its owner and its other names stay.
        return
    remove(path)
    if entry["was"] != "absent":
        path.parent.mkdir(parents=True, exist_ok=True)
    if entry["was"] == "folder":
        path.mkdir()
    elif entry["was"] == "link":
        path.symlink_to(entry["target"])
    elif entry["was"] == "file":
        shutil.move(kept, path)


def _entries(folder: Path) -> list[tuple[dict[str, Any], Path]]:
    return sorted(((json.loads(file.read_text()), file) for file in folder.glob("*.json")), key=lambda e: e[0]["path"])


def changed(folder: Path) -> list[str]:
    return [entry["path"] for entry, _ in _entries(folder) if not _unchanged(Path(entry["path"]), entry)]


def undo(folder: Path) -> list[str]:
    """Returns the paths that it has put back. If one cannot be, the folder stays, with the originals in it."""
    done, failures = [], []
    for entry, file in _entries(folder):
        try:
            if not _unchanged(Path(entry["path"]), entry):
                _put_back(Path(entry["path"]), entry, file.with_suffix(""))
                done.append(entry["path"])
            if "mode" in entry and os.stat(entry["path"]).st_mode != entry["mode"]:
                os.chmod(entry["path"], entry["mode"])
            file.unlink()
        except OSError as error:
            failures.append(f"{entry['path']} ({error.strerror}; what was kept is {file.with_suffix('')})")
    if failures:
        raise RunFailed(f"a rerun changed files that could not be put back: {', '.join(failures)}.")
    return done


if __name__ == "__main__":
    undo(Path(sys.argv[1], ORIGINALS))
    remove(Path(sys.argv[1]))
