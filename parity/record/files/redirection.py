"""Replaces Python's file functions in an isolated start, so that they work in its view."""

from __future__ import annotations

import builtins
import contextlib
import errno
import functools
import importlib.util
import io
import os
import shutil
import sys
import threading
from typing import Any, Callable

from ..imports import when_imported
from .shadow import Shadow, folder_of, is_same_place, within

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_thread = threading.local()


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
            if found == full or is_same_place(found, full, follow):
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
