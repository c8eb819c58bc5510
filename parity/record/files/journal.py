"""A list of the files that this process writes, and of those it reads that an earlier start wrote."""

from __future__ import annotations

import atexit
import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any, Callable

from ..config import FilesConfig
from ..guard import Guard, Hook
from ..imports import INSTALLED, when_imported
from .redirection import WRITING, Redirection
from .shadow import folder_of, within

_MAX_LISTED = 100_000
_STANDARD = os.path.dirname(os.__file__)
CACHE, DOWNLOAD, LOG, OWN, TENSORS = "cache", "download", "log", "own", "tensors"
FETCHED = "fetched"
"""Written just after a network request: most likely a download, and perhaps something made from one."""
# These caches are keyed by all that they depend on, so they are never stale, and nobody's work.
_CACHES = (
    "_frozen_importlib_external", "importlib._bootstrap_external", "torch._inductor", "torch._dynamo",
    "torch.utils.cpp_extension", "triton", "numba", "matplotlib.font_manager", "filelock", "IPython.core.history",
    "multiprocessing.shared_memory", "transformers.dynamic_module_utils",
)  # fmt: skip
_DOWNLOADS = (
    "huggingface_hub.file_download", "huggingface_hub._snapshot_download", "datasets.builder", "datasets.download",
    "datasets.utils.file_utils", "torch.hub", "torchvision.datasets", "torchaudio.datasets", "sklearn.datasets",
    "urllib.request", "pooch", "gdown", "kagglehub", "nltk.downloader", "tiktoken.load", "s3transfer",
)  # fmt: skip
_TRACKERS = ("wandb", "mlflow", "tensorboard", "tensorboardX", "comet_ml", "clearml", "neptune", "aim", "logging")
_CLIENTS = ("socket", "http", "urllib", "urllib3", "requests", "httpx", "httpcore", "contextlib")
_KINDS = {CACHE: _CACHES, DOWNLOAD: _DOWNLOADS, LOG: _TRACKERS}


def _kind(module: str, function: str) -> str | None:
    if module in ("tarfile", "zipfile") and "extract" in function:
        return DOWNLOAD
    for kind, names in _KINDS.items():
        if any(module == name or module.startswith(f"{name}.") for name in names):
            return kind
    return None


def _callers() -> Iterator[Any]:
    frame: Any = sys._getframe(1)
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith(("_parity.", "parity.record.")):
            yield frame
        frame = frame.f_back


def _is_the_users(frame: Any) -> bool:
    file = frame.f_code.co_filename
    return not (file.startswith("<frozen") or within(file, _STANDARD) or INSTALLED.match(file))


def _writer() -> str:
    """Who is writing a file. The search ends at the user's own code: what that does is its own."""
    for frame in _callers():
        if kind := _kind(str(frame.f_globals.get("__name__")), frame.f_code.co_name):
            return kind
        if _is_the_users(frame):
            break
    return OWN


def _requested_by_the_user() -> bool:
    """Whether this network request is the script's own, and not one that a library makes for itself."""
    outside = (frame for frame in _callers() if str(frame.f_globals.get("__name__")).partition(".")[0] not in _CLIENTS)
    return any(map(_is_the_users, islice(outside, 1)))


class Journal:
    def __init__(self, config: FilesConfig, redirection: Redirection | None) -> None:
        self.folder, self.repository, self.redirection = config.journal, config.repository, redirection
        self.ignored = ("/dev", "/proc", "/sys", *config.ignored)
        self.earlier: dict[str, int] = config.earlier
        """Each with the time of its last change."""
        self.earlier_names = set(map(os.path.basename, self.earlier))
        self.written: dict[str, str] = {}
        self._reached: set[str] = set()
        self._latest = self._copying = ""
        self._requesters: set[int] = set()

    def _real(self, path: Any) -> str:
        path = os.path.realpath(os.fsdecode(path))
        return self.redirection.shadow.name(path) if self.redirection else path

    def _place(self, path: Any, descriptor: int | None = None) -> str:
        """The entry itself, even if it is a link."""
        path = os.fsdecode(path)
        if descriptor is not None and descriptor >= 0:
            path = os.path.join(folder_of(descriptor), path)
        parent, name = os.path.split(path.rstrip(os.sep) or path)
        return os.path.normpath(os.path.join(self._real(parent), name))

    def log(self, **entry: object) -> None:
        descriptor = os.open(os.path.join(self.folder, f"{os.getpid()}.jsonl"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        try:
            os.write(descriptor, json.dumps(entry).encode() + b"\n")
        finally:
            os.close(descriptor)

    def _writing(self, path: str, kind: str | None = None) -> None:
        """`kind` holds if it is the script itself that writes."""
        if within(path, *self.ignored) or (writer := _writer()) == CACHE:
            return
        kind = kind if kind and writer == OWN else writer
        if self.written.get(path) != kind:
            self.written[path] = kind
            self.log(wrote=path, kind=kind, new=not os.path.lexists(path))

    def _reading(self, path: str) -> None:
        if self.repository and not INSTALLED.match(path) and len(self._reached) < _MAX_LISTED:
            real = self._real(path)
            if within(real, self.repository) and not within(real, *self.ignored) and real not in self._reached:
                self._reached.add(real)
                self.log(reached=real)
        if not self.earlier or (os.path.basename(path) not in self.earlier_names and not os.path.islink(path)):
            return
        path = self._real(path)
        if path not in self.earlier or not os.path.exists(path) or _writer() != OWN:
            return
        if self.earlier.pop(path) == os.stat(path).st_mtime_ns:  # Or a process of this start has written it afresh.
            self.log(read=path, time=time.monotonic())

    def _opened(self, path: Any, mode: Any, flags: int) -> None:
        if isinstance(path, int):
            return
        path = os.fsdecode(path)
        if not flags & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND):
            self._reading(path)
        if flags & WRITING and not os.path.isdir(path):
            path, thread = self._real(path), threading.get_ident()
            kind = FETCHED if thread in self._requesters else None
            self._writing(path, self.written.get(self._copying, FETCHED) if self._copying else kind)
            if path in self.written:
                self._requesters.discard(thread)
                self._latest = path
            self._copying = ""

    def _requested(self, *_: Any) -> None:
        if not _requested_by_the_user():
            return
        if self._latest and os.path.isfile(self._latest) and not os.path.getsize(self._latest):  # Opened beforehand.
            self._writing(self._latest, FETCHED)
        else:
            self._requesters.add(threading.get_ident())

    def _copied(self, source: Any, target: Any) -> None:
        """A copy of a file that this process did not make is as good as a download."""
        self._copying = self._real(source)

    def _renamed(self, source: Any, target: Any, source_folder: int | None, target_folder: int | None) -> None:
        source, target = self._place(source, source_folder), self._place(target, target_folder)
        walk = () if os.path.islink(source) else os.walk(source)
        inside = (os.path.join(parent, name) for parent, folders, files in walk for name in (*folders, *files))
        for path in (source, *inside):
            self._writing(target + path[len(source) :], self.written.get(path))

    def _made(self, path: Any, mode: int = 0, folder: int | None = None) -> None:
        if not os.path.lexists(path := self._place(path, folder)):
            self._writing(path)

    def _linked(self, source: Any, target: Any, *folders: int | None) -> None:
        self._made(target, 0, folders[-1])

    def _truncated(self, path: Any, length: int) -> None:
        if not isinstance(path, int):
            self._writing(self._real(path))

    def _connected(self, database: Any) -> None:
        path = os.fsdecode(database).removeprefix("file:").partition("?")[0]
        if path and ":memory:" not in path and _writer() == OWN and not within(path := self._real(path), *self.ignored):
            self._reading(path)
            if not os.path.exists(path):
                self._writing(path)
            else:
                self.log(database=path, changed=os.stat(path).st_mtime_ns)

    def _list_modules(self, repository: str, script: list[str]) -> None:
        """Where they came from, for the launcher to check that the project's own are the repository's."""
        files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
        named = {name: file for name, file in files.items() if isinstance(file, str) and os.path.isabs(file)}
        named.update(("__main__", file) for file in script)
        real = {name: self._real(file) for name, file in named.items() if "." not in name or not INSTALLED.match(file)}
        self.log(modules={name: file for name, file in real.items() if "." not in name or within(file, repository)})

    def audit_hook(self, guard: Guard) -> Callable[[str, tuple[Any, ...]], None]:
        handlers: dict[str, Callable[..., None]] = {
            "open": self._opened,
            "os.rename": self._renamed,
            "os.mkdir": self._made,
            "os.link": self._linked,
            "os.symlink": self._linked,
            "os.truncate": self._truncated,
            "sqlite3.connect": self._connected,
            "shutil.copyfile": self._copied,
            "urllib.Request": self._requested,
            "http.client.connect": self._requested,
            "socket.getaddrinfo": self._requested,
        }

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers and not Redirection.is_busy():
                guard.run(handlers[event], *arguments)

        return hook

    def attach(self, guard: Guard) -> None:
        """torch and safetensors open their files from C++ and Rust, which Python's audit events do not show."""

        def saving(target: Any) -> Hook:
            if isinstance(target, (str, os.PathLike)) or isinstance(target := getattr(target, "name", None), str):
                self._writing(self._real(target), TENSORS)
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
            original, redirection = module.safe_open, self.redirection

            class Reader(type):
                """The class cannot be subclassed, and a function in its place would fail as a type."""

                def __call__(cls, filename: Any, *args: Any, **kwargs: Any) -> Any:
                    guard.run(lambda: self._reading(os.fspath(filename)))
                    return original(redirection.path(filename) if redirection else filename, *args, **kwargs)

                def __instancecheck__(cls, instance: Any) -> bool:
                    return isinstance(instance, original)

            module.safe_open = Reader("safe_open", (), {})

        if self.repository:
            # Python forgets a script's file before exit.
            script = [os.path.abspath(word) for word in getattr(sys, "argv", [])[:1] if word.endswith(".py")]
            atexit.register(guard.run, self._list_modules, self.repository, script)
        when_imported("torch", lambda module: guard.run(attach_torch, module))
        when_imported("safetensors", lambda module: guard.run(attach_reader, module))
        when_imported("safetensors.torch", lambda module: guard.run(attach_safetensors, module))
        when_imported("safetensors.numpy", lambda module: guard.run(attach_safetensors, module))
