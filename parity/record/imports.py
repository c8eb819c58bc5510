"""Runs code of ours once the script has imported a module. We import nothing on its behalf."""

from __future__ import annotations

import importlib.util
import sys
import threading
from typing import Any, Callable


class _After:
    """Finds a module as the other finders would, and runs its actions once it has really been imported."""

    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[Any], Any]]] = {}
        self._searching: set[tuple[int, str]] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        search = threading.get_ident(), name
        if name not in self.actions or search in self._searching:
            return None
        self._searching.add(search)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching.discard(search)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            load = spec.loader.exec_module

            def load_then_act(module: Any) -> None:
                load(module)
                for action in self.actions.pop(module.__name__, ()):
                    action(module)

            spec.loader.exec_module = load_then_act
        return spec


_FINDER = _After()


def when_imported(name: str, action: Callable[[Any], Any]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
        return
    _FINDER.actions.setdefault(name, []).append(action)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
