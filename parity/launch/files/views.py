"""Copy-on-write views. An isolated start finds the user's files, and whatever it does to them stays in its view."""

import ctypes
import getpass
import json
import os
import shutil
import stat
import struct
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import islice
from pathlib import Path

from parity.console import say
from parity.errors import RunFailed, UsageError
from parity.launch.files import overlay
from parity.launch.process import Command
from parity.launch.reaper import discard
from parity.record.config import ShadowConfig
from parity.record.files.shadow import Shadow, within
from parity.record.imports import INSTALLED
from parity.storage import CLAIM, atomically

Changes = dict[str, str | None]
"""Paths, each with the file that it is a copy of, `FOLDER`, or None for one that is gone. Folders come first.

A folder that was removed and made anew stands twice: as gone, and then with a slash after its name.
"""
FOLDER = "/"
Stamp = tuple[int, int]

_MAX_ENTRIES, _MAX_BYTES, _LARGE_FILE = 20_000, 1 << 30, 64 << 20
_NO_OUTPUTS = {CLAIM, "pyvenv.cfg", "conda-meta", ".git"}
"""A folder that holds one of these is a run folder, an environment or another repository."""
_IN_OPEN = 0x20


def stamp(path: str) -> Stamp | None:
    try:
        found = os.lstat(path)
    except OSError:
        return None
    return found.st_mtime_ns, found.st_size


def library_caches(env: dict[str, str]) -> list[str]:
    """Of downloads and compiled kernels. They are keyed by content, and too dear to fill again in each start."""
    home = env.get("XDG_CACHE_HOME", "~/.cache")
    hub = env.get("HF_HOME", f"{home}/huggingface")
    with suppress(KeyError, OSError):  # A container's user may have no name.
        env = {"TORCHINDUCTOR_CACHE_DIR": f"{tempfile.gettempdir()}/torchinductor_{getpass.getuser()}"} | env
    folders = (
        env.get("HF_HUB_CACHE", f"{hub}/hub"),
        env.get("HF_DATASETS_CACHE", f"{hub}/datasets"),
        env.get("HF_XET_CACHE", f"{hub}/xet"),
        f"{env.get('TORCH_HOME', f'{home}/torch')}/hub",
        env.get("TORCH_EXTENSIONS_DIR", f"{home}/torch_extensions"),
        env.get("TRITON_CACHE_DIR", "~/.triton/cache"),
        env.get("TORCHINDUCTOR_CACHE_DIR"),
    )
    return [os.path.realpath(os.path.expanduser(folder)) for folder in folders if folder]


@dataclass(frozen=True)
class Scope:
    """What a view holds. Every path is absolute, and has no link in it."""

    cwd: str
    project: str
    """The working directory, or its repository."""
    real: list[str]
    """Folders in which writes are real: Parity's own, and libraries' caches."""
    covered: list[str]
    """Folders inside those in which they are not."""
    likely: list[str]
    """Where the start may well write."""
    given: Changes
    """How it differs from the disk to begin with."""
    scheduled: bool = False
    """Whether Slurm starts its ranks, which are then outside our mounts, and perhaps on other machines."""


class View(ABC):
    shadow: ShadowConfig | None = None
    """For the recorder, if it has to redirect Python's writes."""
    inside: str | None = None
    """For the recorder, if a process can be started outside the view."""
    shortfall: str | None = None
    """What the view cannot do."""

    def __init__(self, folder: str, scope: Scope) -> None:
        self.folder, self.scope, self.scratch = folder, scope, [folder]

    @abstractmethod
    def around(self, command: Command) -> Command:
        """The command that runs this one inside the view."""

    @abstractmethod
    def _contents(self) -> Iterator[tuple[str, str | None]]:
        """As `Changes`, perhaps with some that are none. Every `given` path that is still there is among them."""

    def changes(self) -> Changes:
        """What the start has done, once it has ended."""
        contents = list(self._contents())
        there = {path for path, source in contents if source}
        found: Changes = {path: None for path, was in self.scope.given.items() if was and path.rstrip("/") not in there}
        for path, source in contents:
            before = self.scope.given.get(path, path)
            if "__pycache__" in path.split("/") or (source is None and not (before and os.path.lexists(before))):
                continue
            if found.get(path, FOLDER) is None and source:  # A folder that was removed, and made anew.
                found[f"{path}/"] = source
            elif source in (None, FOLDER) or not before or stamp(source) != stamp(before):
                found[path] = source
        return found

    def bypassed(self) -> list[str] | None:
        """The `given` paths whose real files were opened all the same. None if that is not known."""
        return []

    def discard(self) -> None:
        for folder in self.scratch:
            discard(folder)


class Overlay(View):
    """The kernel's own, which holds for any program."""

    def __init__(self, folder: str, scope: Scope) -> None:
        super().__init__(folder, scope)
        self.inside = f"{folder}/{overlay.INSIDE}"

    def around(self, command: Command) -> Command:
        plan = Path(self.folder, "plan.json")
        plan.write_text(json.dumps({"layer": self.folder, **asdict(self.scope)}))
        return replace(command, words=[sys.executable, "-IS", overlay.__file__, str(plan), *command.words])

    def changes(self) -> Changes:
        self._keep_bytecode()
        return super().changes()

    def _keep_bytecode(self) -> None:
        """uv installs none, and with it thrown away, each start would compile all of torch again."""
        for path, source in self._contents():
            is_bytecode = path.endswith(".pyc") and "/__pycache__/" in path and INSTALLED.match(path)
            if source and is_bytecode and not os.path.lexists(path):
                with suppress(OSError):
                    Path(path).parent.mkdir(exist_ok=True)
                    with atomically(Path(path)) as scratch:
                        shutil.copyfile(source, scratch)

    def _contents(self) -> Iterator[tuple[str, str | None]]:
        for link in Path(self.folder).glob("*/at"):
            yield from self._walk(str(link.with_name("upper")), os.readlink(link))

    def _walk(self, upper: str, place: str) -> Iterator[tuple[str, str | None]]:
        os.chmod(upper, 0o700)
        for entry in list(os.scandir(upper)):
            path, mode = os.path.join(place, entry.name), entry.stat(follow_symlinks=False).st_mode
            if stat.S_ISCHR(mode):  # How an overlay marks what is gone.
                yield path, None
            elif stat.S_ISDIR(mode):
                with suppress(OSError):
                    if os.getxattr(entry, "user.overlay.opaque") == b"y":
                        yield path, None
                yield path, FOLDER
                yield from self._walk(entry.path, path)
            elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
                yield path, entry.path


class Copy(View):
    """A copy of the project in a shadow tree. Outside the copy it holds only for Python."""

    def __init__(self, folder: str, scope: Scope, reason: str) -> None:
        super().__init__(folder, scope)
        self.shortfall = (
            f"it ran in a copy of its folder, since {reason}. If a shell or native code wrote outside that, "
            "or to what was too large to copy, those writes were real."
        )
        # Temporary files pass between Python and other programs, and a socket's path must be short.
        self._temporary = os.path.realpath(tempfile.mkdtemp(prefix="parity-"))
        self.scratch.append(self._temporary)
        self.shadow = ShadowConfig(f"{folder}/root", [*scope.real, self._temporary], scope.covered)
        self._tree = Shadow(self.shadow)
        self._before: dict[str, tuple[Stamp | None, int]] = {}
        self._watch: tuple[int, dict[int, str]] | None = None

    def _fill(self) -> None:
        """Copies folders and small files, the shallowest first. The rest, such as a data set, is linked."""
        tree, project, entries, size = self._tree, self.scope.project, _MAX_ENTRIES, _MAX_BYTES
        for folder in (project, self.scope.cwd):
            tree.copy_folders(folder)
        parent = os.path.dirname(project)
        neighbours = (os.path.join(parent, name) for name in os.listdir(tree.root + parent) if name[0] != ".")
        waiting = deque([project, *filter(os.path.isfile, islice(neighbours, 100))])
        while waiting:
            name = waiting.popleft()
            with suppress(FileNotFoundError, PermissionError):
                if os.path.islink(name):
                    self._repoint(name)
                elif not os.path.isdir(name):
                    # A linked script would look for its modules beside its original.
                    if name.endswith((".py", ".sh")) or os.path.getsize(name) <= min(size, _LARGE_FILE):
                        size -= os.path.getsize(name)
                        tree.copy(name)
                elif not tree.is_real(name) and not name.endswith("/.git/objects"):
                    with os.scandir(name) as listing:
                        inside = [entry.name for entry in islice(listing, entries + 1)]
                    if len(inside) <= entries and _NO_OUTPUTS.isdisjoint(inside):
                        tree.copy(name)
                    if not tree.is_placeholder(name):
                        inside = os.listdir(tree.root + name)
                        entries = max(0, entries - len(inside))
                        waiting += (os.path.join(name, inner) for inner in inside)

    def _repoint(self, link: str) -> None:
        """One that names the project by its whole path would lead out of the copy."""
        if os.path.isabs(os.readlink(link)) and within(aim := os.path.realpath(link), self.scope.project):
            os.remove(self._tree.root + link)
            os.symlink(self._tree.root + aim, self._tree.root + link)

    def _moved(self, word: str) -> str:
        """A word that names something in the project by its whole path, by itself or after an equals sign."""
        option, equals, path = word.rpartition("=")
        found = self._tree.find(path, follow=False) if os.path.isabs(path) else path
        return f"{option}{equals}{found}" if within(found, self._tree.root + self.scope.project) else word

    def around(self, command: Command) -> Command:
        tree, scope = self._tree, self.scope
        self._fill()
        for path in scope.likely:  # However large, since a shell may write over them.
            if within(path, scope.project) and os.path.isfile(path) and scope.given.get(path, path) == path:
                tree.claim(path, "change")
        for path, source in scope.given.items():
            if not tree.is_real(path) and within(target := tree.claim(path, "replace", follow=False), tree.root):
                overlay.put(source, target)
        self._before = {path: self._identity(source) for path, source in self._walk("/") if source != FOLDER}
        self._watch_the_real_files()
        cwd = tree.root + scope.cwd
        os.makedirs(cwd, exist_ok=True)
        env = {name: self._moved(value) for name, value in command.env.items()}
        env |= {"PWD": cwd, "TMPDIR": self._temporary}
        return replace(command, words=list(map(self._moved, command.words)), env=env, cwd=Path(cwd))

    def _identity(self, file: str) -> tuple[Stamp | None, int]:
        return stamp(file), os.lstat(file).st_ino

    def _walk(self, folder: str) -> Iterator[tuple[str, str]]:
        for entry in list(os.scandir(self._tree.root + folder)):
            path = os.path.join(folder, entry.name)
            if entry.is_dir(follow_symlinks=False):
                yield path, FOLDER
                os.chmod(entry, 0o700)
                yield from self._walk(path)
            elif entry.is_symlink() or entry.is_file():
                yield path, entry.path

    def _contents(self) -> Iterator[tuple[str, str | None]]:
        now = dict(self._walk("/"))
        folders = [path for path, source in now.items() if source == FOLDER and os.access(path, os.R_OK)]
        for folder in filter(os.path.isdir, folders):
            gone = (os.path.join(folder, name) for name in os.listdir(folder))
            yield from ((path, None) for path in gone if path not in now and not self._tree.is_real(path))
        for path, source in now.items():
            is_as_it_was = self._before.get(path) == self._identity(source) or self._is_as_made(path, source)
            if source == FOLDER or path in self.scope.given or not is_as_it_was:
                yield path, source

    def _is_as_made(self, path: str, link: str) -> bool:
        return os.path.islink(link) and os.readlink(link) in (path, os.path.islink(path) and os.readlink(path))

    def _watch_the_real_files(self) -> None:
        """Native code that names one by its whole path gets the real file, which only the kernel can tell us."""
        if sys.platform == "linux" and (watcher := (libc := ctypes.CDLL(None)).inotify_init1(os.O_NONBLOCK)) >= 0:
            paths = [path for path in self.scope.given if os.path.isfile(path)]
            watched = {libc.inotify_add_watch(watcher, os.fsencode(path), _IN_OPEN): path for path in paths}
            self._watch = watcher, watched

    def bypassed(self) -> list[str] | None:
        if self.scope.scheduled or self._watch is None or -1 in self._watch[1]:
            return None
        (watcher, watched), events = self._watch, b""
        with suppress(BlockingIOError):
            events = os.read(watcher, 1 << 20)
        return sorted({watched[number] for number, *_ in struct.iter_unpack("iIII", events) if number in watched})

    def discard(self) -> None:
        if self._watch:
            os.close(self._watch[0])
            self._watch = None
        super().discard()


def _why_no_overlay(home: str, cwd: str) -> str | None:
    """Tries one with its layer in `home`. Some file systems take the mount, and then cannot remove a folder."""
    with tempfile.TemporaryDirectory(dir=home) as trial:
        os.makedirs(folder := f"{os.path.realpath(trial)}/folder/inner")
        folder = os.path.dirname(folder)
        view = Overlay(tempfile.mkdtemp(dir=trial), Scope(cwd, cwd, [], [], [], {folder: None, f"{folder}/": FOLDER}))
        done = subprocess.run(view.around(Command([])).words, capture_output=True, text=True)
        view.discard()
    return done.stderr.strip().rpartition("(")[2].rstrip(")") or "they failed" if done.returncode else None


_homes: dict[tuple[int, str], str | None] = {}
"""Why no overlay can be had, by the device that would hold its layer and by the working directory."""


@cache
def _say_once(text: str) -> None:
    say(text)


def new_view(scratch: Path, scope: Scope) -> View:
    """An overlay wherever one can be had. Call `discard` however it ends."""
    asked = os.environ.get("PARITY_ISOLATION", "")
    if asked not in ("", "overlay", "copy"):
        raise UsageError(f"PARITY_ISOLATION must be overlay or copy, not {asked!r}.")
    reason = "PARITY_ISOLATION asks for that" if asked == "copy" else "this system has no overlay mounts"
    if scope.scheduled:
        reason = "Slurm starts its ranks outside any mounts of ours"
    # A network file system cannot hold a layer, so the temporary folder is tried too.
    for home in (os.path.realpath(scratch), os.path.realpath(tempfile.gettempdir())):
        if asked == "copy" or scope.scheduled or sys.platform != "linux":
            break
        if (key := (os.stat(home).st_dev, scope.cwd)) not in _homes:
            _homes[key] = _why_no_overlay(home, scope.cwd)
        if _homes[key] is None:
            return Overlay(tempfile.mkdtemp(prefix="parity-view-", dir=home), scope)
        reason = f"overlay mounts are not to be had here ({_homes[key]})"
    if asked == "overlay":
        raise RunFailed(f"PARITY_ISOLATION asks for an overlay, and {reason}.")
    view = Copy(os.path.realpath(tempfile.mkdtemp(prefix="parity-view-", dir=scratch)), scope, reason)
    _say_once(f"Isolating starts in a copy of their folder, since {reason}. A shell's writes outside it are real.")
    return view
