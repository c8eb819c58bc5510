"""Remembers, from one use of Parity to the next, which files each command has written."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path

from parity.launch.files.survey import stamp
from parity.storage import atomically, cache_folder, text_digest

_MAX_FILES = 20_000


def _path(words: list[str]) -> Path:
    return cache_folder("written") / f"{text_digest(words)}.json"


def still_there(commands: Iterable[list[str]]) -> dict[str, str]:
    """The files that are as a start of one of these commands left them, each with its kind."""
    found: dict[str, str] = {}
    for words in commands:
        with contextlib.suppress(OSError, ValueError):
            entries = json.loads(_path(words).read_text())
            found |= {path: kind for path, (kind, *then) in entries.items() if stamp(path) == tuple(then)}
    return found


def remember(words: list[str], written: dict[str, str]) -> None:
    kinds = list((still_there([words]) | written).items())[-_MAX_FILES:]
    if entries := {path: [kind, *now] for path, kind in kinds if (now := stamp(path))}:
        with atomically(_path(words)) as scratch:
            scratch.write_text(json.dumps(entries))
