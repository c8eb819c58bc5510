"""Did these two training runs do the same thing, and if not, where and why?

The names in `__all__` are the public API. They load on first use, so importing this package costs nothing.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from parity.errors import NO_WINDOWS, UsageError

if TYPE_CHECKING:
    from parity.api import check, compare_traces, diff, require
    from parity.report.result import Finding, Result
    from parity.workloads.interface import Workload

__all__ = ["Finding", "Result", "UsageError", "Workload", "check", "compare_traces", "diff", "require"]
_HOMES = {"Finding": "parity.report.result", "Result": "parity.report.result", "Workload": "parity.workloads.interface"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'parity' has no attribute {name!r}")
    if sys.platform == "win32":
        raise UsageError(NO_WINDOWS)
    return getattr(importlib.import_module(_HOMES.get(name, "parity.api")), name)
