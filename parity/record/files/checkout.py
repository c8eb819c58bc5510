"""Makes a copy of another commit import its own code, where an editable install points at the user's checkout."""

from __future__ import annotations

import atexit
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

from ..config import CheckoutConfig
from ..guard import Guard
from .journal import Journal


class _Redirect:
    def __init__(self, guard: Guard, root: str, copy: str) -> None:
        self.guard, self.root, self.copy = guard, root + os.sep, copy + os.sep

    def moved(self, path: str) -> str:
        """What git does not track, such as a virtual environment, is only linked into the copy, and stays."""
        real = os.path.realpath(path) + os.sep
        if not real.startswith(self.root) or real.startswith(self.copy):
            return path
        inside = (self.copy + real[len(self.root) :]).rstrip(os.sep)
        return path if os.path.realpath(inside) + os.sep == real else inside

    def move_search_path(self) -> None:
        sys.path[:] = [self.moved(entry) if entry and isinstance(entry, str) else entry for entry in sys.path]

    def _others(self, name: str, path: Any, target: Any) -> Any:
        finders = (finder for finder in sys.meta_path if getattr(finder, "__module__", "").startswith("__editable__"))
        return next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)

    def _find(self, name: str, path: Any, target: Any) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec is None or spec.origin is None:
            spec = self._others(name, path, target)
        if spec is None or not spec.has_location or self.moved(spec.origin) == spec.origin:
            return None
        if not os.path.exists(origin := self.moved(spec.origin)):
            return ModuleNotFoundError(f"No module named {name!r} at this commit", name=name)
        return importlib.util.spec_from_file_location(name, origin)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        found = None if name in sys.builtin_module_names else self.guard.run(self._find, name, path, target)
        if isinstance(found, ImportError):
            raise found
        return found


def attach(guard: Guard, journal: Journal, config: CheckoutConfig) -> None:
    """At exit it lists where modules came from, for the launcher to check."""
    root, copy = config.root, config.copy
    if copy != root:
        redirect = _Redirect(guard, root, copy)
        redirect.move_search_path()
        sys.meta_path.insert(0, redirect)
    # Python forgets a script's file before exit.
    started = [os.path.abspath(word) for word in getattr(sys, "argv", [])[:1] if word.endswith(".py")]

    def list_modules() -> None:
        files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
        real = {
            name: os.path.realpath(file)
            for name, file in files.items()
            if isinstance(file, str) and os.path.isabs(file)
        }
        real.update(("__main__", os.path.realpath(file)) for file in started)
        kept = {name: file for name, file in real.items() if "." not in name or file.startswith(root + os.sep)}
        journal.log(modules={name: file for name, file in kept.items() if "." not in name or "-packages" not in file})

    atexit.register(guard.run, list_modules)
