"""Did these two training runs do the same thing, and if not, where and why?

The names in `__all__` are the public API. They load on first use, so importing this package costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

from parity.errors import UsageError

if TYPE_CHECKING:
    from parity.api import check, compare_traces, diff, require
    from parity.report.result import Finding, Result

__all__ = ["Finding", "Result", "UsageError", "check", "compare_traces", "diff", "require"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'parity' has no attribute {name!r}")
    return getattr(importlib.import_module("parity.report.result" if name[0].isupper() else "parity.api"), name)
