"""A copy-on-write view with no help from the kernel: a second tree of paths, into which Python's writes are sent.

The shadow of /a/b is ROOT/a/b. What has not been copied is a placeholder there, a link to its own real path, so that a
shell that starts inside the tree can read everything.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import os
import posix
import shutil
import sys
from collections.abc import Iterator

from ..config import ShadowConfig

_MAX_LINKS = 40
_KERNELS = ("/dev", "/proc", "/sys")


def within(path: str, *folders: str) -> bool:
    return f"{path}/".startswith(_prefixes(folders))


@functools.lru_cache(64)
def _prefixes(folders: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(os.path.join(folder, "") for folder in folders)


def _link(path: str) -> str | None:
    """Asks posix, whose functions have not been replaced as those of os have."""
    try:
        return posix.readlink(path)
    except OSError:
        return None


def is_same_place(first: str, second: str, follow: bool) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(*(posix.stat(path, follow_symlinks=follow) for path in (first, second)))
    (folder, name), (other_folder, other_name) = os.path.split(first), os.path.split(second)
    is_there = any(posix.access(path, os.F_OK) or _link(path) for path in (first, second))
    return not is_there and name == other_name != "" and is_same_place(folder, other_folder, follow=True)


def folder_of(descriptor: int) -> str:
    if sys.platform == "linux":
        return os.readlink(f"/proc/self/fd/{descriptor}")
    return os.fsdecode(fcntl.fcntl(descriptor, getattr(fcntl, "F_GETPATH", 50), bytes(1024)).rstrip(b"\0"))


class Shadow:
    def __init__(self, config: ShadowConfig) -> None:
        self.root, self.real, self.covered = config.root, [*_KERNELS, *config.real], config.covered

    def name(self, path: str) -> str:
        """The real path that one in the shadow stands for."""
        return path[len(self.root) :] or "/" if within(path, self.root) else path

    def is_real(self, name: str) -> bool:
        return within(name, *self.real) and not within(name, *self.covered)

    def is_placeholder(self, name: str) -> bool:
        return _link(self.root + name) == name

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with open(f"{self.root}.lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _link_in_the_shadow(self, name: str) -> str | None:
        link = _link(self.root + name)
        if link is None and not posix.access(self.root + name, os.F_OK) and posix.access(name, os.F_OK):
            with self._locked():  # Another rank may be between a placeholder and its folder.
                return _link(self.root + name)
        return link

    def find(self, path: str, follow: bool = True) -> str:
        """Where the view has this absolute path: in the shadow, or still at its real place.

        It goes name by name, since a link may lead out of the shadow to a path that has a shadow of its own.
        """
        waiting, name, links = self.name(path).split("/")[::-1], "", 0
        placeholder = None
        while waiting:
            if (part := waiting.pop()) in ("", "."):
                continue
            parent, name = name, name.rpartition("/")[0] if part == ".." else f"{name}/{part}"
            if placeholder and not within(name, placeholder):
                placeholder = None
            if name in _KERNELS:  # Their links, such as /dev/stdout, mean something else to each process.
                return "/".join([name, *waiting[::-1]])
            link = _link(name) if placeholder or self.is_real(name) else self._link_in_the_shadow(name)
            if link == name or (link is None and self.covered and self.is_placeholder(name)):
                placeholder = placeholder or name
            elif link and (follow or any(waiting)):
                if (links := links + 1) > _MAX_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
                waiting += self.name(link).split("/")[::-1]
                name = "" if link.startswith("/") else parent
                placeholder = placeholder if name else None
        return name if placeholder or self.is_real(name) else self.root + name

    def copy(self, name: str, content: bool = True) -> None:
        """Replaces a placeholder with a copy of its file, or with a folder of placeholders."""
        if not self.is_placeholder(name):
            return
        new = f"{self.root}.new"
        if os.path.isdir(name):
            os.mkdir(new)
            with contextlib.suppress(PermissionError), os.scandir(name) as entries:
                for entry in (entry for entry in entries if entry.name != "__pycache__"):
                    with contextlib.suppress(FileNotFoundError):
                        os.symlink(os.readlink(entry) if entry.is_symlink() else entry.path, f"{new}/{entry.name}")
            os.remove(self.root + name)
        elif os.path.isfile(name):
            os.close(os.open(new, os.O_CREAT | os.O_TRUNC, 0o600))
            (shutil.copy2 if content else shutil.copymode)(name, new)
        else:  # A pipe, a socket or a device.
            return
        os.rename(new, self.root + name)

    def copy_folders(self, name: str) -> None:
        """This one, and all those above it."""
        if name == "/":
            if not os.path.isdir(self.root):
                os.mkdir(self.root)
                for entry in os.scandir("/"):
                    os.symlink(os.readlink(entry) if entry.is_symlink() else entry.path, self.root + entry.path)
            return
        self.copy_folders(parent := os.path.dirname(name))
        if not os.access(parent, os.R_OK) and os.path.isdir(name) and not os.path.lexists(self.root + name):
            os.symlink(name, self.root + name)  # A folder that cannot be listed has no placeholders.
        if os.path.isdir(name):
            self.copy(name)

    def _copy_tree(self, name: str) -> None:
        self.copy(name)
        if not os.path.islink(self.root + name) and os.path.isdir(self.root + name):
            for inner in os.listdir(self.root + name):
                self._copy_tree(os.path.join(name, inner))

    def claim(self, path: str, use: str, follow: bool = True) -> str:
        """Where to "change" this path, or "empty" it, "move" it with all that it holds, or "replace" its entry."""
        name = self.name(self.find(path, follow))
        if self.is_real(name):
            return name
        with self._locked():
            self.copy_folders(os.path.dirname(name))
            if use == "move":
                self._copy_tree(name)
            elif use != "replace" or os.path.isdir(name):
                self.copy(name, content=use != "empty")
        return self.root + name
