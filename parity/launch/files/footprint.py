"""Follows one start's use of files, through its processes' journals and a survey of its working directory."""

import contextlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from parity.launch.checkout import Checkout
from parity.launch.files import ledger
from parity.launch.files.mentions import Mentions
from parity.launch.files.survey import Stamp, open_for_writing, stamp, survey
from parity.launch.files.undo import ORIGINALS, changed, undo
from parity.launch.process import Command
from parity.record.config import FilesConfig
from parity.record.files import originals
from parity.record.files.origins import DOWNLOAD, LOG, OWN
from parity.storage import cache_folder

_BYTES_TO_COPY, _LARGE_FILE = 1 << 30, 64 << 20
STRAY = "stray"


@dataclass
class Footprint:
    written: dict[str, str] = field(default_factory=dict)
    """By Python, each with its kind."""
    by_other_programs: set[str] = field(default_factory=set)
    others: list[str] = field(default_factory=list)
    """Those of them that it left, and that hold no saved tensors."""
    strays: set[str] = field(default_factory=set)
    """Changed meanwhile, by the command or by anyone else."""
    earlier_strays: set[str] = field(default_factory=set)
    """Those of earlier starts that it left as they were. C code may have read them unseen."""
    touched: set[str] = field(default_factory=set)
    """Removed, renamed or given another mode, by Python."""
    displaced: list[str] = field(default_factory=list)
    """Put back or removed after it, though it may have been someone else who changed them. Each has a copy."""
    reads: dict[str, tuple[str, float]] = field(default_factory=dict)
    """Of files that an earlier start wrote: the kind, and when."""
    modules: list[dict[str, str]] = field(default_factory=list)
    reached: set[str] = field(default_factory=set)
    """For a copy of another commit: what it read, in the copy or through it."""
    failure: str | None = None


@dataclass(frozen=True)
class Care:
    """What a start must be kept from, and what it may share."""

    commands: list[list[str]]
    """Those whose earlier starts must not feed this one."""
    shared: tuple[Path, ...] = ()
    undone: bool = False
    earlier: tuple[Footprint, ...] = ()
    """Of the first starts so far, whose files an undone start must leave as they are."""


def _within(path: str, folders: list[str]) -> bool:
    return any(f"{path}{os.sep}".startswith(f"{folder}{os.sep}") for folder in folders)


class FileWatch:
    def __init__(
        self,
        words: list[str],
        command: Command,
        scratch: Path,
        own: Path,
        ours: list[Path],
        care: Care,
        checkout: Checkout | None,
    ) -> None:
        """`words` are the command as it is remembered, `own` its {out}, and `ours` the folders that are Parity's."""
        self.words, self.named, self.scratch, self.care = words, Mentions(command), scratch, care
        self.own = os.path.realpath(own)
        self.root = Path(command.cwd or Path.cwd())
        self.ignored = [os.path.realpath(folder) for folder in (*ours, scratch, cache_folder(""))]
        self.shared = list(map(os.path.realpath, care.shared))
        remembered = ledger.still_there([words, *care.commands])
        self.earlier = {path: kind for path, kind in remembered.items() if not _within(path, self.shared)}
        if checkout:
            self.earlier |= {checkout.in_the_tree(path): kind for path, kind in self.earlier.items()}
        self.held_open: set[str] = set()
        self._journal, self._originals = scratch / "journal", scratch / ORIGINALS
        self._journal.mkdir()
        self._before = self._survey()
        if care.undone:
            self._keep_earlier_files()

    def _survey(self) -> dict[str, Stamp | None]:
        ours = [*self.ignored, self.own]
        return survey(self.root, ours) | {
            path: now for path, now in self.named.survey().items() if not _within(path, ours)
        }

    @property
    def config(self) -> FilesConfig:
        return FilesConfig(
            journal=str(self._journal),
            scratch=str(self.scratch),
            originals=str(self._originals) if self.care.undone else None,
            own=self.own,
            ignored=self.ignored,
            shared=self.shared,
            earlier={path: now[0] for path in self.earlier if (now := stamp(path))},
        )

    def _keep_earlier_files(self) -> None:
        """Python's writes are caught as they come. This is for those of a shell, or of a library's own C code."""
        self._originals.mkdir()
        budget = _BYTES_TO_COPY
        for footprint in self.care.earlier:
            for path in (*footprint.by_other_programs, *footprint.strays):
                originals.keep(str(self._originals), path)
            for path in (path for path, kind in footprint.written.items() if kind != DOWNLOAD and stamp(path)):
                size = os.path.getsize(path)
                originals.keep(
                    str(self._originals), path, link=size > min(budget, _LARGE_FILE) and path not in self.named
                )
                budget -= min(size, _LARGE_FILE)

    def look_at(self, family: list[psutil.Process]) -> None:
        self.held_open |= open_for_writing(family)

    def _entries(self) -> Iterator[dict[str, Any]]:
        for file in self._journal.iterdir():
            for line in file.read_bytes().splitlines():
                with contextlib.suppress(ValueError):  # Cut short by a kill.
                    yield json.loads(line)

    def seconds_since_a_save(self) -> float:
        """0 while a living process is in the middle of one."""
        latest = 0.0
        for file in self._journal.iterdir():
            if marks := re.findall(rb'"saving": (\w+)', file.read_bytes()[-4096:]):
                if marks[-1] == b"true" and psutil.pid_exists(int(file.stem)):
                    return 0
                latest = max(latest, file.stat().st_mtime)
        return time.time() - latest

    def _read_journals(self) -> Footprint:
        found = Footprint()
        for entry in self._entries():
            if "wrote" in entry:
                found.written[entry["wrote"]] = entry["kind"]
            elif "touched" in entry:
                found.touched.add(entry["touched"])
            elif "read" in entry:
                found.reads.setdefault(entry["read"], (self.earlier[entry["read"]], entry["time"]))
            elif "reached" in entry:
                found.reached.add(entry["reached"])
            elif "modules" in entry:
                found.modules.append(entry["modules"])
            found.failure = entry.get("failed", found.failure)
        return found

    def _attribute(self, found: Footprint) -> None:
        """A changed file is the command's if it held it open, its wrapper names it, or it made the file's folder."""
        news = {
            path for path, now in self._survey().items() if now != self._before.get(path, ())
        } - found.written.keys()
        found.by_other_programs = {path for path in self.held_open if not _within(path, [*self.ignored, self.own])}
        found.by_other_programs -= found.written.keys()
        if not news:
            return
        others = open_for_writing(psutil.process_iter())
        footprints = (found, *self.care.earlier)
        made = [path for each in footprints for path in (*each.written, *each.by_other_programs) if os.path.isdir(path)]
        for path in sorted(news - others):
            source = path.endswith((".py", ".sh")) and path in self._before  # The user's own edit.
            if path in self.held_open or _within(path, made) or (path in self.named and not source):
                found.by_other_programs.add(path)
                if os.path.isdir(path):
                    made.append(path)
            elif not source and not os.path.isdir(path):
                found.strays.add(path)

    def finish(self, displaced: Path) -> Footprint:
        """Undoes the start, if it is to be. What goes then, and was not surely the script's, is kept in `displaced`."""
        found = self._read_journals()
        found.others = [path for path, kind in found.written.items() if kind == OWN and os.path.isfile(path)]
        found.earlier_strays = {
            path for path, kind in self.earlier.items() if kind == STRAY and self._before.get(path) == stamp(path)
        }
        try:
            self._attribute(found)
            if self.care.undone:
                self._remove_new(found, displaced)
        finally:
            if self.care.undone:
                undo(self._originals)
        if not self.care.undone:
            fed = {
                path: kind
                for path, kind in found.written.items()
                if kind not in (DOWNLOAD, LOG) and os.path.isfile(path)
            }
            others = dict.fromkeys(found.by_other_programs, OWN) | dict.fromkeys(found.strays, STRAY)
            ledger.remember(self.words, others | fed)
        return found

    def _remove_new(self, found: Footprint, displaced: Path) -> None:
        new = {
            path
            for path in found.by_other_programs
            if path not in self._before and _within(path, [os.path.realpath(self.root)])
        }
        unsure = new.union(changed(self._originals)) - self.held_open - found.written.keys() - found.touched
        found.displaced = sorted(filter(os.path.isfile, unsure))
        for path in found.displaced:
            target = displaced / Path(path).relative_to(Path(path).anchor)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, target)
        for path in sorted(new, reverse=True):
            with contextlib.suppress(OSError):
                (os.rmdir if os.path.isdir(path) else os.remove)(path)
