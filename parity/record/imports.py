"""Runs code of ours once the script has imported a module. We import nothing on its behalf."""

from __future__ import annotations

import importlib.util
import re
import sys
import threading
from importlib.machinery import ModuleSpec
from typing import Any, Callable

INSTALLED = re.compile(r".*/(?:(?:site|dist)-packages|environments/[0-9a-f]{20})/(.*)")
"""A file of an installed package, or of one that `parity upgrade` has laid over those, and its name among them."""


class _After:
    """Finds a module as the other finders would, and runs its actions once it has really been imported."""

    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[Any], Any]]] = {}
        self.loaded: set[str] = set()
        self._searching: set[tuple[int, str]] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        search = threading.get_ident(), name
        if name not in self.actions or search in self._searching:
            return None
        # find_spec asks every finder, this one too.
        self._searching.add(search)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching.discard(search)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            # Not at once: libraries call find_spec only to see whether a package is there.
            load = spec.loader.exec_module

            def load_then_act(module: Any) -> None:
                load(module)
                self.loaded.add(module.__name__)
                for action in self.actions.pop(module.__name__, ()):
                    action(module)

            spec.loader.exec_module = load_then_act
        return spec


_FINDER = _After()


def _once_initialised(spec: Any, action: Callable[[], Any]) -> None:
    """Its loader is already running. All that importlib does after that is to clear this flag."""
    kind: Any = type(spec)

    def set_attribute(self: Any, name: str, value: Any) -> None:
        kind.__setattr__(self, name, value)
        if name == "_initializing" and not value:
            self.__class__ = ModuleSpec
            action()

    spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": set_attribute})


def when_imported(name: str, action: Callable[[Any], Any]) -> None:
    """The module may be half imported, if it is the one that brought in torch, and so us."""
    if name not in sys.modules:
        _FINDER.actions.setdefault(name, []).append(action)
        if _FINDER not in sys.meta_path:
            sys.meta_path.insert(0, _FINDER)
        return
    spec = getattr(sys.modules[name], "__spec__", None)
    if getattr(spec, "_initializing", False) and name not in _FINDER.loaded:
        _once_initialised(spec, lambda: when_imported(name, action))
    else:
        action(sys.modules[name])
