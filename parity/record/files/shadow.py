"""A copy-on-write view with no help from the kernel: a second tree of paths, into which Python's writes are sent.

The shadow of /a/b is ROOT/a/b. What has not been copied is a placeholder there, a link to its own real path, so that a
shell that starts inside the tree can read everything. Python's functions are given the shadow's paths.
"""

from __future__ import annotations

import builtins
import contextlib
import errno
import fcntl
import functools
import importlib.util
import io
import os
import posix
import shutil
import sys
import threading
from collections.abc import Iterator
from typing import Any, Callable

from ..config import ShadowConfig
from ..imports import when_imported

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_MAX_LINKS = 40
_KERNELS = ("/dev", "/proc", "/sys")
_thread = threading.local()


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


def _is_same_place(first: str, second: str, follow: bool) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(*(posix.stat(path, follow_symlinks=follow) for path in (first, second)))
    (folder, name), (other_folder, other_name) = os.path.split(first), os.path.split(second)
    is_there = any(posix.access(path, os.F_OK) or _link(path) for path in (first, second))
    return not is_there and name == other_name != "" and _is_same_place(folder, other_folder, follow=True)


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


class _Builtin:
    """Like the function that it stands for, and unlike one of Python's, it takes no `self` as a class's attribute."""

    def __init__(self, original: Any, replacement: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._replacement = functools.partial(replacement, original)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(*args, **kwargs)

    def __reduce__(self) -> str:
        return str(self.__dict__["__name__"])


def _replace(owner: Any, name: str, replacement: Callable[..., Any], *aliases: Any) -> None:
    if (original := getattr(owner, name, None)) is None:
        return
    new = _Builtin(original, replacement)
    new.__module__ = owner.__name__  # Where pickle will look for it.
    for place in (owner, *aliases):
        setattr(place, name, new)
    # Before Python 3.11, pathlib keeps the functions that it found, and an editable install imports it before we run.
    accessor = getattr(sys.modules.get("pathlib"), "_NormalAccessor", object)
    for key in [key for key, value in vars(accessor).items() if value is original]:
        setattr(accessor, key, new)
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        if original in able:
            able.add(new)


def mend_renames() -> None:
    """An overlay refuses to rename a folder that was there before, or to rename from one mount to another."""

    def rename(original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        try:
            original(src, dst, **kwargs)
        except OSError as error:
            if error.errno != errno.EXDEV or any(kwargs.values()):
                raise
            is_folder, beside = os.path.isdir(src) and not os.path.islink(src), f"{os.fsdecode(dst)}.{os.getpid()}"
            if is_folder:
                shutil.copytree(src, beside, symlinks=True)
            else:
                shutil.copy2(src, beside, follow_symlinks=False)
            original(beside, dst)
            (shutil.rmtree if is_folder else os.remove)(src)

    for name in ("rename", "replace"):
        _replace(os, name, rename)


class _Entry:
    """An os.DirEntry under its real name, which does not let on that it is a placeholder."""

    def __init__(self, folder: Any, name: Any, path: Any) -> None:
        self.name, self.path, self._full = name, path, os.path.join(folder, os.fsdecode(name))

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._full, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._full).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self._full)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._full) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._full) and (follow_symlinks or not self.is_symlink())


class _Listing(contextlib.AbstractContextManager):
    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> _Listing:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *exception: object) -> None:
        self._entries = iter(())

    __exit__ = close


class Redirection:
    """Gives the shadow's paths to Python's functions, and to those of torch and others that open files themselves."""

    def __init__(self, shadow: Shadow) -> None:
        self.shadow = shadow

    @staticmethod
    def is_busy() -> bool:
        """Whether this thread is at work on the shadow, so that its use of files is not the script's."""
        return getattr(_thread, "busy", False)

    def path(self, path: Any, use: str = "read", follow: bool = True, folder: int | None = None) -> Any:
        """The script's own argument, unless that would lead elsewhere."""
        if self.is_busy() or not isinstance(path, (str, bytes, os.PathLike)) or not os.fspath(path):
            return path
        _thread.busy = True  # What follows calls the very functions that have been replaced.
        try:
            full = os.fsdecode(path)
            if not os.path.isabs(full):
                full = os.path.join(os.getcwd() if folder is None else folder_of(folder), full)
            found = self.shadow.find(full, follow) if use == "read" else self.shadow.claim(full, use, follow)
            if found == full or _is_same_place(found, full, follow):
                return path
            return os.fsencode(found) if isinstance(path, bytes) else found
        finally:
            _thread.busy = False

    def _wrap(self, owner: Any, name: str, *uses: tuple[int, str, str], follow: bool = True) -> None:
        """Each of `uses` has an argument's place, its name, and what is done to it."""

        def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            words, follows = list(args), follow and kwargs.get("follow_symlinks", True)
            for place, key, use in uses:
                folder = kwargs.get(f"{key}_dir_fd", kwargs.get("dir_fd"))
                if place < len(words):
                    words[place] = self.path(words[place], use, follows, folder)
                elif key in kwargs:
                    kwargs[key] = self.path(kwargs[key], use, follows, folder)
            return original(*words, **kwargs)

        if owner is os:
            _replace(os, name, call)
        elif original := getattr(owner, name, None):
            setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: call(original, *args, **kwargs)))

    def _open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        use = "empty" if "w" in mode else "change" if set(mode) & set("ax+") else "read"
        return original(self.path(file, use), mode, *args, **kwargs)

    def _os_open(self, original: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        use = "empty" if flags & os.O_TRUNC else "change" if flags & WRITING else "read"
        return original(self.path(path, use, not flags & os.O_NOFOLLOW, kwargs.get("dir_fd")), flags, *args, **kwargs)

    def _scandir(self, original: Any, path: Any = ".") -> Any:
        if self.is_busy():
            return original(path)
        path, is_descriptor = "." if path is None else path, isinstance(path, int)
        folder = folder_of(path) if is_descriptor else os.path.realpath(os.fsdecode(path))
        if not within(self.path(self.shadow.name(folder)), self.shadow.root):
            return original(self.path(path))
        names = os.listdir(folder if is_descriptor else path)
        return _Listing([_Entry(folder, name, name if is_descriptor else os.path.join(path, name)) for name in names])

    def _connect(self, original: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
        text = os.fsdecode(database)
        scheme = "file:" if text.startswith("file:") else ""
        path, mark, query = text[len(scheme) :].partition("?") if scheme else (text, "", "")
        if path and ":memory:" not in path and "mode=memory" not in query:
            use = "read" if "mode=ro" in query else "change"
            for suffix in ("-wal", "-shm", "-journal"):  # SQLite would write through their placeholders.
                self.path(path + suffix, use)
            database = f"{scheme}{self.path(path, use)}{mark}{query}"
        return original(database, *args, **kwargs)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """importlib has its own ways to files, and an editable install's finder points at the real ones."""
        finders = (each for each in sys.meta_path if getattr(each, "__module__", "").startswith("__editable__"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is None or not spec.has_location or (origin := self.path(spec.origin)) == spec.origin:
            return None
        return importlib.util.spec_from_file_location(name, origin)

    def _path_hook(self, entry: str) -> Any:
        """For a folder that is put on sys.path later, by its real name."""
        if (found := self.path(entry)) != entry:
            for hook in (hook for hook in sys.path_hooks if hook != self._path_hook):
                with contextlib.suppress(ImportError):
                    return hook(found)
        raise ImportError(entry)

    def _refuse_the_rest(self, event: str, arguments: tuple[Any, ...]) -> None:
        """An open that came by none of the replaced functions, as io.FileIO's does, must not reach a real file."""
        writes = event == "open" and arguments[2] & WRITING and "__pycache__" not in str(arguments[0])
        if writes and self.path(path := arguments[0], "change") != path:
            raise PermissionError(errno.EACCES, "Parity cannot isolate this write without overlay mounts", path)

    def install(self) -> None:
        sys.addaudithook(self._refuse_the_rest)
        sys.path[:] = [self.path(entry) for entry in sys.path]
        sys.path_hooks.insert(0, self._path_hook)
        sys.meta_path.insert(0, self)
        _replace(io, "open", self._open, builtins)
        _replace(os, "open", self._os_open)
        _replace(os, "scandir", self._scandir)
        for use, follow, names in (
            ("read", True, "stat access listdir chdir getxattr listxattr"),
            ("read", False, "lstat readlink"),
            ("change", True, "chmod chown utime truncate setxattr removexattr"),
            ("replace", False, "mkdir mkfifo remove unlink rmdir"),
        ):
            for name in names.split():
                self._wrap(os, name, (0, "path", use), follow=follow)
        for name in ("rename", "replace", "link"):
            self._wrap(os, name, (0, "src", "move"), (1, "dst", "replace"), follow=False)
        self._wrap(os, "symlink", (1, "dst", "replace"), follow=False)

        def in_torch(torch: Any) -> None:
            for owner in (torch, torch.serialization, torch.jit, torch.jit.RecursiveScriptModule):
                self._wrap(owner, "save", (1, "f", "empty"))
                self._wrap(owner, "load", (0, "f", "read"))
            torch.serialization.save, torch.serialization.load = torch.save, torch.load

        def in_export(export: Any) -> None:
            self._wrap(export, "save", (1, "f", "empty"))
            self._wrap(export, "load", (0, "f", "read"))

        when_imported("torch", in_torch)
        when_imported("torch.export", in_export)
        when_imported("sqlite3", lambda module: _replace(module, "connect", self._connect, module.dbapi2))
        for module in ("safetensors.torch", "safetensors.numpy"):
            when_imported(module, lambda module: self._wrap(module, "save_file", (1, "filename", "empty")))
