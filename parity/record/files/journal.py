"""A list of the files that this process writes, and of those it reads that an earlier start wrote."""

from __future__ import annotations

import fcntl
import json
import os
import sys
import threading
import time
from typing import Any, Callable

from ..config import FilesConfig
from ..guard import Guard, Hook
from ..imports import when_imported
from . import originals, origins

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_MAX_LISTED = 100_000
FETCHED = "fetched"
"""Written just after a network request: most likely a download, and perhaps something made from one."""


def _folder_of(descriptor: int) -> str:
    if sys.platform == "linux":
        return os.readlink(f"/proc/self/fd/{descriptor}")
    return os.fsdecode(fcntl.fcntl(descriptor, getattr(fcntl, "F_GETPATH", 50), bytes(1024)).rstrip(b"\0"))


def _place(path: Any, descriptor: int | None = None) -> str:
    """The entry itself, even if it is a link."""
    path = os.fsdecode(path)
    if descriptor is not None and descriptor >= 0:
        path = os.path.join(_folder_of(descriptor), path)
    parent, name = os.path.split(path.rstrip(os.sep) or path)
    return os.path.normpath(os.path.join(os.path.realpath(parent), name))


class Journal:
    def __init__(self, config: FilesConfig) -> None:
        self.folder, self.originals = config.journal, config.originals
        self.ignored = tuple(f"{folder}{os.sep}" for folder in ("/dev", "/proc", "/sys", *config.ignored))
        self.own = os.path.join(config.own, "")
        """The folder of this start alone."""
        self.earlier: dict[str, int] = config.earlier
        """Each with the time of its last change."""
        self.checkout, self._from_the_tree = config.checkout, set[str]()
        self.earlier_names = set(map(os.path.basename, self.earlier))
        self.written: dict[str, str] = {}
        self._latest = self._copying = ""
        self._requesters: set[int] = set()

    def log(self, **entry: object) -> None:
        descriptor = os.open(os.path.join(self.folder, f"{os.getpid()}.jsonl"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        try:
            os.write(descriptor, json.dumps(entry).encode() + b"\n")
        finally:
            os.close(descriptor)

    def _changing(self, path: str, kind: str | None = None, removes: bool = False, tree: bool = False) -> None:
        if f"{path}{os.sep}".startswith(self.ignored):
            return
        writer = origins.writer()
        if writer == origins.CACHE:
            return
        if self.originals and writer != origins.DOWNLOAD and not f"{path}{os.sep}".startswith(self.own):
            (originals.keep_tree if tree else originals.keep)(self.originals, path, removes)
            if removes:
                self.log(touched=path)
        kind = kind if kind and writer == origins.OWN else writer
        if not removes and self.written.get(path) != kind:
            self.written[path] = kind
            self.log(wrote=path, kind=kind)

    def _reading(self, path: Any) -> None:
        if self.checkout and self.checkout.copy != self.checkout.root and "-packages" not in path:
            self._reading_the_tree(os.path.realpath(path))
        if not self.earlier:
            return
        if os.path.basename(path) not in self.earlier_names and not os.path.islink(path):
            return
        path = os.path.realpath(path)
        if path not in self.earlier or not os.path.exists(path) or origins.writer() != origins.OWN:
            return
        if self.earlier.pop(path) == os.stat(path).st_mtime_ns:  # Or a process of this start has written it afresh.
            self.log(read=path, time=time.monotonic())

    def _reading_the_tree(self, path: str) -> None:
        """A copy of another commit can still reach the user's checkout, and what git does not track serves both."""
        assert self.checkout
        inside = path.startswith(tuple(os.path.join(tree, "") for tree in (self.checkout.root, self.checkout.copy)))
        if (
            inside
            and "-packages" not in path
            and path not in self._from_the_tree
            and len(self._from_the_tree) < _MAX_LISTED
        ):
            self._from_the_tree.add(path)
            self.log(reached=path)

    def _opened(self, path: Any, mode: Any, flags: int) -> None:
        if isinstance(path, int):
            return
        path = os.fsdecode(path)
        if not flags & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND):
            self._reading(path)
        if flags & _WRITING and not os.path.isdir(path):
            path, thread = os.path.realpath(path), threading.get_ident()
            kind = FETCHED if thread in self._requesters else None
            self._changing(path, self.written.get(self._copying, FETCHED) if self._copying else kind)
            if path in self.written:
                self._requesters.discard(thread)
                self._latest = path
            self._copying = ""

    def _requested(self, *_: Any) -> None:
        if not origins.requested_by_the_user():
            return
        if self._latest and os.path.isfile(self._latest) and not os.path.getsize(self._latest):  # Opened beforehand.
            self._changing(self._latest, FETCHED)
        else:
            self._requesters.add(threading.get_ident())

    def _copied(self, source: Any, target: Any) -> None:
        """A copy of a file that this process did not make is as good as a download."""
        self._copying = os.path.realpath(os.fsdecode(source))

    def _renamed(self, source: Any, target: Any, source_folder: int | None, target_folder: int | None) -> None:
        source, target = _place(source, source_folder), _place(target, target_folder)
        kind = self.written.get(source)
        if self.originals and source not in self.written:  # It may be changed under its new name.
            self._changing(source, tree=True)
        self._changing(target, removes=True, tree=True)
        self._note(target, kind)
        for parent, folders, files in () if os.path.islink(source) else os.walk(source):
            for inner in (os.path.join(parent, name) for name in (*folders, *files)):
                self._changing(target + inner[len(source) :], removes=True)
                self._note(target + inner[len(source) :], self.written.get(inner))

    def _note(self, path: str, kind: str | None) -> None:
        writer = origins.writer()
        if writer != origins.CACHE and not path.startswith(self.ignored):
            self.written[path] = kind or writer
            self.log(wrote=path, kind=self.written[path])

    def _made(self, path: Any, mode: int = 0, folder: int | None = None) -> None:
        if not os.path.lexists(path := _place(path, folder)):
            self._changing(path)

    def _linked(self, source: Any, target: Any, *folders: int | None) -> None:
        self._made(target, 0, folders[-1])

    def _removed(self, path: Any, folder: int | None = None) -> None:
        self._changing(_place(path, folder), removes=True)

    def _altered(self, path: Any, *_: Any) -> None:
        if not isinstance(path, int):
            self._changing(os.path.realpath(os.fsdecode(path)))

    def _chmodded(self, path: Any, mode: int, folder: int | None) -> None:
        if self.originals and not isinstance(path, int):
            self._changing(os.path.realpath(_place(path, folder)), removes=True)

    def _connected(self, database: Any) -> None:
        path = os.fsdecode(database).removeprefix("file:").partition("?")[0]
        if path and ":memory:" not in path:
            self._reading(path)
            for suffix in ("", "-journal", "-wal", "-shm"):
                self._altered(path + suffix)

    def audit_hook(self, guard: Guard) -> Callable[[str, tuple[Any, ...]], None]:
        handlers: dict[str, Callable[..., None]] = {
            "open": self._opened,
            "os.rename": self._renamed,
            "os.mkdir": self._made,
            "os.link": self._linked,
            "os.symlink": self._linked,
            "os.remove": self._removed,
            "os.rmdir": self._removed,
            "os.truncate": self._altered,
            "os.chmod": self._chmodded,
            "sqlite3.connect": self._connected,
            "shutil.copyfile": self._copied,
            "urllib.Request": self._requested,
            "http.client.connect": self._requested,
            "socket.getaddrinfo": self._requested,
        }

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                guard.run(handlers[event], *arguments)

        return hook

    def attach(self, guard: Guard) -> None:
        """torch and safetensors open their files from C++ and Rust, which Python's audit events do not show."""

        def saving(target: Any) -> Hook:
            if isinstance(target, (str, os.PathLike)) or isinstance(target := getattr(target, "name", None), str):
                self._changing(os.path.realpath(target), "tensors")
                self.log(saving=True)
                try:
                    yield
                finally:
                    self.log(saving=False)

        def torch_save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> Hook:
            return saving(f)

        def save_file(tensors: Any = None, filename: Any = None, *args: Any, **kwargs: Any) -> Hook:
            return saving(filename)

        def attach_torch(torch: Any) -> None:
            guard.wrap(torch, "save", torch_save, torch.serialization)
            for owner in (torch.jit, torch.jit.RecursiveScriptModule):
                guard.wrap(owner, "save", lambda m, f, *args, **kwargs: saving(f))

        def attach_safetensors(module: Any) -> None:
            guard.wrap(module, "save_file", save_file)

        def attach_reader(module: Any) -> None:
            original = module.safe_open

            class Reader(type):
                """The class cannot be subclassed, and a function in its place would fail as a type."""

                def __call__(cls, filename: Any, *args: Any, **kwargs: Any) -> Any:
                    guard.run(lambda: self._reading(os.fspath(filename)))
                    return original(filename, *args, **kwargs)

                def __instancecheck__(cls, instance: Any) -> bool:
                    return isinstance(instance, original)

            module.safe_open = Reader("safe_open", (), {})

        when_imported("torch", lambda module: guard.run(attach_torch, module))
        when_imported("safetensors", lambda module: guard.run(attach_reader, module))
        when_imported("safetensors.torch", lambda module: guard.run(attach_safetensors, module))
        when_imported("safetensors.numpy", lambda module: guard.run(attach_safetensors, module))
