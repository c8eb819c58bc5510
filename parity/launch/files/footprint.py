"""What one start did to files, and what it took from earlier starts.

Its Python processes keep journals. Any other program's writes show in its view, or else in a survey of its folder.
"""

import json
import os
import re
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import psutil

from parity.errors import RunFailed
from parity.launch.checkout import Checkout
from parity.launch.files.views import FOLDER, Changes, Scope, Stamp, View, library_caches, new_view, stamp
from parity.launch.process import SRUN, Command
from parity.record.config import FilesConfig
from parity.record.files.journal import DOWNLOAD, FETCHED, LOG, OWN, TENSORS
from parity.record.files.shadow import within
from parity.storage import CACHES, CLAIM, atomically, cache_folder, text_digest

NATIVE, STRAY = "native", "stray"
"""Written by the start, though not by Python; and changed meanwhile, by the start or by anyone else."""
_MAX_SURVEYED, _MAX_REMEMBERED, _MAX_SCRIPT = 100_000, 20_000, 1 << 16
_PASSED_OVER = {"__pycache__", "node_modules", "site-packages"}
_NOT_THE_SCRIPTS = {CLAIM, "pyvenv.cfg"}
"""A folder that holds one of these is a run folder of ours, or an environment."""


@dataclass
class Footprint:
    written: dict[str, str] = field(default_factory=dict)
    """Files and folders, each with its kind."""
    left: dict[str, tuple[str, Stamp]] = field(default_factory=dict)
    """Those that could feed a later start, each with its kind and as it was left."""
    others: list[str] = field(default_factory=list)
    """Those that the script left from Python, and that hold no saved tensors."""
    created: set[str] = field(default_factory=set)
    """On the real disk."""
    changes: Changes = field(default_factory=dict)
    """In its view, as far as they were kept."""
    reads: dict[str, tuple[str, float]] = field(default_factory=dict)
    """Of files that an earlier start wrote: the kind, and when."""
    unwatched: set[str] = field(default_factory=set)
    """Left by earlier starts, not from Python, and still as they were. Native code may have read them unseen."""
    modules: list[dict[str, str]] = field(default_factory=list)
    reached: set[str] = field(default_factory=set)
    """For another commit: what Python read in the repository."""
    bypassed: list[str] | None = field(default_factory=list)
    """As `View.bypassed`."""
    failure: str | None = None


@dataclass(frozen=True)
class FilePolicy:
    """What a start must be kept from, and what it may share."""

    commands: list[list[str]]
    """Those whose earlier starts must not feed this one."""
    shared: tuple[Path, ...] = ()
    isolated: bool = False
    """Whether its writes go to a view."""
    follows: tuple[Footprint, ...] = ()
    """Starts whose files it finds, as it would on disk."""
    forgets: tuple[Footprint, ...] = ()
    """Later ones. Of the files that they made, it finds only downloads and what is shared."""
    saved: Path | None = None
    """Where to keep what it writes in its view."""


def _survey(root: str, ignored: list[str]) -> dict[str, Stamp | None]:
    """The shallowest first, up to a limit. A folder has no stamp. Hidden entries are passed over."""
    found: dict[str, Stamp | None] = {}
    waiting = deque([root])
    while waiting and len(found) < _MAX_SURVEYED:
        with suppress(OSError), os.scandir(waiting.popleft()) as listing:
            entries = list(islice(listing, _MAX_SURVEYED))
            if len(entries) == _MAX_SURVEYED or (found and _NOT_THE_SCRIPTS.intersection(e.name for e in entries)):
                continue
            for entry in sorted(entries, key=lambda entry: entry.name):
                if entry.name.startswith(".") or entry.name in _PASSED_OVER or entry.path in ignored:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    found[entry.path] = None
                    waiting.append(entry.path)
                else:
                    found[entry.path] = stamp(entry.path)
    return found


def _open_for_writing(processes: Iterable[psutil.Process]) -> set[str]:
    paths: set[str] = set()
    for process in processes:
        with suppress(psutil.Error, OSError):
            paths.update(file.path for file in process.open_files() if getattr(file, "mode", "r") != "r")
    return paths


def _words_of(command: Command, cwd: str) -> set[str]:
    """Those of a command and of its wrapper scripts, since any of them may name a file."""
    texts = [*command.words[1:], *command.env.values()]
    for path in [Path(cwd, word) for word in command.words if command.wrapped]:
        with suppress(OSError, ValueError):
            if path.suffix != ".py" and path.is_file() and path.stat().st_size < _MAX_SCRIPT:
                texts.append(path.read_text())
    return {os.path.expanduser(os.path.expandvars(word)) for word in re.findall(r"[\w./~${}-]+", "\n".join(texts))}


def _memory_of(words: list[str]) -> Path:
    """What a command has left on disk is remembered, or a stale cache would pass at the next use of Parity."""
    return cache_folder("written") / f"{text_digest(words)}.json"


def _recall(commands: Iterable[list[str]]) -> dict[str, tuple[str, Stamp]]:
    found = {}
    for words in commands:
        with suppress(OSError, ValueError):
            for path, (kind, *then) in json.loads(_memory_of(words).read_text()).items():
                if (now := stamp(path)) and now == tuple(then):
                    found[path] = kind, now
    return found


def _remember(words: list[str], left: dict[str, tuple[str, Stamp]]) -> None:
    # Under srun, a file that is a stray to one task may be another's checkpoint, which is then known better.
    known = _recall([words])
    left = {path: (kind, then) for path, (kind, then) in left.items() if kind != STRAY or path not in known}
    if entries := list((known | left).items())[-_MAX_REMEMBERED:]:
        with atomically(_memory_of(words)) as scratch:
            scratch.write_text(json.dumps({path: [kind, *then] for path, (kind, then) in entries}))


def _outermost(path: str, is_new: Callable[[str], bool]) -> str:
    while is_new(parent := os.path.dirname(path)) and parent != path:
        path = parent
    return path


def _inherited(policy: FilePolicy, shared: list[str]) -> Changes:
    """How a start's view differs from the disk. A new folder stays or goes whole, as scripts test for the folder."""
    given: Changes = {}
    kinds = (item for each in policy.forgets for item in each.written.items())
    needed = {path for path, kind in kinds if kind in (DOWNLOAD, FETCHED) or within(path, *shared)}
    needed.difference_update(*(each.written for each in policy.follows))  # Such as the checkpoint that it resumes from.
    created = {path for each in policy.forgets for path in each.created}

    def top(path: str) -> str:
        return _outermost(path.rstrip("/"), lambda folder: folder in created or not os.path.lexists(folder))

    kept = set(map(top, needed))
    for each, follows in [*((each, True) for each in policy.follows), *((each, False) for each in policy.forgets)]:
        for path, source in each.changes.items():
            if follows or top(path) in kept:
                key = f"{path}/" if source == FOLDER and given.get(path, FOLDER) is None else path
                given.pop(key, None)  # So that it comes after whatever has removed its folder.
                given[key] = source
    # One that another start went on to read may be someone else's, which only happened to appear meanwhile.
    kept.update(top(path) for each in policy.forgets for path, (kind, _) in each.reads.items() if kind != TENSORS)
    return given | dict.fromkeys(sorted(set(map(top, created)) - kept))


class FileWatch:
    """Call `finish` or `discard`, however the start ends."""

    def __init__(
        self,
        words: list[str],
        command: Command,
        scratch: Path,
        own: Path,
        ours: list[Path],
        policy: FilePolicy,
        checkout: Checkout | None,
    ) -> None:
        """`words` are the command as it is remembered, `own` its {out}, and `ours` the folders that are Parity's."""
        self.words, self.scratch, self.policy, self.checkout = words, scratch, policy, checkout
        self.own, self.cwd = os.path.realpath(own), os.path.realpath(command.cwd or Path.cwd())
        self.ignored = [os.path.realpath(folder) for folder in (*ours, scratch, *map(cache_folder, CACHES))]
        self.shared = list(map(os.path.realpath, policy.shared))
        self.caches = library_caches(os.environ | command.env)
        self.earlier = _recall([words, *policy.commands])
        for footprint in (*policy.follows, *policy.forgets):
            self.earlier |= footprint.left
        self._named, self._wrapped = _words_of(command, self.cwd), command.wrapped
        self._scheduled = SRUN in map(os.path.basename, [command.words[0], *self._named])
        self._held_open: set[str] = set()
        self._journal = scratch / "journal"
        self._journal.mkdir()
        self.view = new_view(scratch, self._scope()) if policy.isolated else None
        self._before = {} if self.view else self._survey()

    def _named_paths(self) -> list[str]:
        paths = (os.path.realpath(os.path.join(self.cwd, word)) for word in self._named)
        return [path for path in paths if not within(path, "/proc", "/sys", "/dev", self.own, *self.ignored)]

    def _scope(self) -> Scope:
        policy, checkout = self.policy, self.checkout
        run_folder = [str(folder.resolve()) for folder in self.scratch.parents if (folder / CLAIM).exists()][:1]
        caches = [folder for folder in self.caches if os.path.isdir(folder) and not within(self.cwd, folder)]
        named = [path for path in self._named_paths() if self._wrapped or not os.path.isfile(path)]
        return Scope(
            cwd=self.cwd,
            project=str(checkout.root) if checkout else self.cwd,
            real=[*run_folder, *filter(os.path.isdir, self.ignored), self.own, *caches],
            # A resumed run has the {out} that holds the whole run's checkpoints, which later starts need as they are.
            covered=[self.own] if any(Path(self.own).iterdir()) else [],
            likely=[self.cwd, *named, *self.earlier],
            given=_inherited(policy, self.shared) | (checkout.given if checkout else {}),
            scheduled=self._scheduled,
        )

    def _survey(self) -> dict[str, Stamp | None]:
        named = {path: stamp(path) for path in self._named_paths() if self._wrapped and os.path.isfile(path)}
        return _survey(self.cwd, [*self.ignored, self.own]) | named

    @property
    def config(self) -> FilesConfig:
        return FilesConfig(
            journal=str(self._journal),
            scratch=str(self.scratch),
            ignored=self.ignored,
            shared=self.shared,
            earlier={path: then[0] for path, (_, then) in self.earlier.items() if not within(path, *self.shared)},
            isolated=self.view is not None,
            shadow=self.view.shadow if self.view else None,
            inside=self.view.inside if self.view else None,
            repository=str(self.checkout.root) if self.checkout else None,
        )

    def look_at(self, family: list[psutil.Process]) -> None:
        if not self.view:
            self._held_open |= _open_for_writing(family)

    def seconds_since_a_save(self) -> float:
        """0 while a living process is in the middle of one."""
        latest = 0.0
        for file in self._journal.iterdir():
            if marks := re.findall(rb'"saving": (\w+)', file.read_bytes()[-4096:]):
                if marks[-1] == b"true" and psutil.pid_exists(int(file.stem)):
                    return 0
                latest = max(latest, file.stat().st_mtime)
        return time.time() - latest

    def has_replaced_files(self) -> bool:
        """Whether a real file that was there before has been changed so far, other than a log."""
        if self.view:
            return False
        found = self._read_journals()[0]
        changed = {path for path, then in self._before.items() if then and stamp(path) != then}
        changed.update(path for path in found.written.keys() - found.created if not within(path, self.own))
        return any(found.written.get(path) != LOG for path in changed)

    def _entries(self) -> Iterator[dict[str, Any]]:
        for file in self._journal.iterdir():
            for line in file.read_bytes().splitlines():
                with suppress(ValueError):  # Cut short by a kill.
                    yield json.loads(line)

    def _read_journals(self) -> tuple[Footprint, dict[str, int | None]]:
        """With the databases that it connected to, each with the time of its last change before that."""
        found, databases = Footprint(), dict[str, int | None]()
        for entry in self._entries():
            if "wrote" in entry:
                found.written[entry["wrote"]] = entry["kind"]
                found.created.update([entry["wrote"]] if entry["new"] and not self.view else [])
            elif "database" in entry:
                databases.setdefault(entry["database"], entry["changed"])
            elif "read" in entry:
                found.reads.setdefault(entry["read"], (self.earlier[entry["read"]][0], entry["time"]))
            elif "reached" in entry:
                found.reached.add(entry["reached"])
            elif "modules" in entry:
                found.modules.append(entry["modules"])
            found.failure = entry.get("failed", found.failure)
        return found, databases

    def _attribute(self, found: Footprint) -> None:
        """On the real disk, a change is the start's if it held the file open, names it, or made the file's folder."""
        news = {path for path, now in self._survey().items() if now != self._before.get(path, ())}
        news |= {path for path in self._held_open if not within(path, *self.ignored, self.own, "/dev")}
        news -= found.written.keys()
        news -= _open_for_writing(psutil.process_iter()) if news else set()
        names = {os.path.basename(word) for word in self._named if self._wrapped}
        made = [path for each in (found, *self.policy.follows) for path in each.written if os.path.isdir(path)]
        for path in sorted(news):
            if path.endswith((".py", ".sh")) and path not in self._held_open:  # The user's own edit.
                continue
            if path in self._held_open or within(path, *made) or os.path.basename(path) in names:
                found.written[path] = OWN
                made += [path] if os.path.isdir(path) else []
            elif not os.path.isdir(path):
                found.written[path] = STRAY
            if path not in self._before and within(path, self.cwd) and "/." not in path.removeprefix(self.cwd):
                found.created.add(path)

    def _keep(self, found: Footprint, changes: Changes, saved: Path) -> None:
        """Moves files out of the view. A run folder may be published, so a login that lands in ~/.netrc is not kept."""
        private = f"{os.path.realpath(Path.home())}/."
        for path, source in changes.items():
            inside, wanted = within(path, self.cwd), found.written.get(path) in (TENSORS, DOWNLOAD, FETCHED)
            is_private = within(path, *self.caches) or (path.startswith(private) and not inside)
            if is_private and not (wanted or within(path, *self.shared)):
                continue
            if source and source != FOLDER:
                target = saved / (os.path.relpath(path, self.cwd) if inside else f"_outside{path}")
                target.parent.mkdir(parents=True, exist_ok=True)
                source = str(shutil.move(source, target))
            if source and not within(path, *self.caches) and (source != FOLDER or not os.path.isdir(path)):
                found.written.setdefault(path.rstrip("/"), NATIVE)
            found.changes[path] = source

    def finish(self) -> Footprint:
        try:
            return self._finish(self.view)
        except OSError as error:
            raise RunFailed(f"what the script wrote could not be gathered: {error}.") from None
        finally:
            self.discard()

    def _finish(self, view: View | None) -> Footprint:
        found, databases = self._read_journals()
        changes = view.changes() if view else {}
        found.bypassed = view.bypassed() if view else []
        for path, changed in databases.items():  # To open one is not to write it.
            if (now := stamp(changes.get(path) or path)) and now[0] != changed and (not view or path in changes):
                found.written[path] = OWN
            else:
                changes.pop(path, None)
        found.others = [p for p, kind in found.written.items() if kind == OWN and os.path.isfile(changes.get(p) or p)]
        if not view:
            self._attribute(found)
        elif self.policy.saved:
            self._keep(found, changes, self.policy.saved)
        for path, kind in found.written.items():
            file = found.changes.get(path, path if not view or within(path, self.own, *self.caches) else None)
            if kind not in (DOWNLOAD, LOG) and file and os.path.isfile(file) and (now := stamp(file)):
                found.left[path] = kind, now
        given = view.scope.given if view else {}
        gone = [path for path, source in given.items() if source is None]
        for path, (kind, then) in self.earlier.items():
            if kind in (STRAY, NATIVE) and path not in changes and not within(path, *gone, *self.shared):
                visible = within(path, self.cwd) and "/." not in path.removeprefix(self.cwd)
                found.unwatched.update([path] if visible and stamp(given.get(path) or path) == then else [])
        # A library's cache is real even in a view, and so is whatever the script itself keeps there.
        _remember(self.words, {p: left for p, left in found.left.items() if not view or within(p, *self.caches)})
        return found

    def discard(self) -> None:
        if self.view:
            self.view.discard()
