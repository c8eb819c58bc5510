"""Every torch operation, in a rerun that is to find the one that differs."""

from __future__ import annotations

from threading import get_ident
from typing import Any

from torch.overrides import TorchFunctionMode

from ..observe.operations import GUARD
from ..recorder import Recorder
from ..torch_guard import compiling
from .forward import in_backward

_TENSOR_ATTRIBUTES = ("data", "T", "mT", "real", "imag")


def attach(recorder: Recorder) -> None:
    operations = recorder.operations

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if compiling():
                return function(*args, **(kwargs or {}))
            name = getattr(function, "__name__", "")
            if name == "__get__":
                attribute = getattr(function.__self__, "__name__", "")
                name = attribute if attribute in _TENSOR_ATTRIBUTES else ""
            idle = recorder.ended or get_ident() in recorder.threads.loading or in_backward()
            if idle or not name or not operations.wants(name):
                return function(*args, **(kwargs or {}))
            return GUARD.call(lambda *a, **k: operations.operation(name, a, k), function, args, kwargs or {})

    Watching().__enter__()
