"""The files that a wrapper names. Nothing shows a shell's writes, so these are the ones that it may have made."""

import contextlib
import os
import re
from itertools import islice
from pathlib import Path

from parity.launch.files.survey import Stamp, stamp
from parity.launch.process import Command

_MAX_SCRIPT, _MAX_ENTRIES = 1 << 16, 1000


class Mentions:
    def __init__(self, command: Command) -> None:
        self.cwd = Path(command.cwd or Path.cwd())
        texts = list(command.words) if command.wrapped else []
        for path in [self.cwd / word for word in texts]:
            with contextlib.suppress(OSError, ValueError):
                if path.suffix != ".py" and path.is_file() and path.stat().st_size < _MAX_SCRIPT:
                    texts.append(path.read_text())
        self.text = "\n".join(texts)

    def __contains__(self, path: str) -> bool:
        return bool(re.search(rf"(?<![\w.-]){re.escape(os.path.basename(path))}(?![\w.-])", self.text))

    def survey(self) -> dict[str, Stamp | None]:
        """Those that are hidden, or outside the working directory, which its survey passes over."""
        found: dict[str, Stamp | None] = {}
        for word in set(re.findall(r"[\w./~${}-]+", self.text)):
            path = os.path.realpath(self.cwd / os.path.expanduser(os.path.expandvars(word)))
            inside: list[str] = []
            with contextlib.suppress(OSError), os.scandir(path) as entries:
                inside = [entry.path for entry in islice(entries, _MAX_ENTRIES) if entry.path in self]
            for each in (path, *inside):
                if os.path.isfile(each) and not each.startswith(("/proc/", "/sys/", "/dev/")):
                    found[each] = stamp(each)
        return found
