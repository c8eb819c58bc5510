"""Reads a git repository, and changes nothing in it."""

import os
import subprocess
from pathlib import Path

from parity.errors import UsageError


def git(folder: Path, *words: str, **env: str) -> str:
    # A hook's own variables would point every command at the user's index.
    inherited = {
        name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
    }
    try:
        done = subprocess.run(
            ["git", "-C", str(folder), *words],
            env=inherited | {"GIT_OPTIONAL_LOCKS": "0"} | env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except OSError as error:
        raise UsageError(f"cannot run git: {error.strerror}.") from None
    if done.returncode:
        raise UsageError(f"git {words[0]} failed in {folder}: {os.fsdecode(done.stderr).strip()[-300:]}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def state_of(folder: Path) -> tuple[str | None, bool]:
    """The commit that is checked out, if any, and whether tracked files differ from it."""
    try:
        return git(folder, "rev-parse", "HEAD"), bool(git(folder, "status", "--porcelain", "--untracked-files=no"))
    except UsageError:
        return None, False
