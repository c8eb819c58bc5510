"""The one guard that every hook runs under. No exception of ours gets past it, and only one thread is inside it.

A hook is a generator. What comes before its `yield` runs before the wrapped function, and the `yield` gives that
function's result. The function itself runs outside the guard, so its own exceptions reach the script as they are.
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import threading
import traceback
from collections.abc import Generator
from typing import Any, Callable, NamedTuple

Hook = Generator[Any, Any, Any]


class Arguments(NamedTuple):
    """Yielded to call the wrapped function with these instead."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _from_a_signal_handler(error: Exception) -> bool:
    """A handler runs wherever the main thread happens to be, and what it raises is the script's."""
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.Signals}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def _begin(hook: Callable[..., Hook], args: Any, kwargs: Any) -> tuple[Hook, Any] | None:
    steps = hook(*args, **kwargs)
    for instead in steps:
        return steps, instead
    return None


def _resume(steps: Hook, result: Any) -> Any:
    try:
        steps.send(result)
    except StopIteration as done:
        return done.value
    return None


class Guard:
    _lock = threading.RLock()
    """One for all guards, since code under one can set off a hook of another."""

    def __init__(self, failed: Callable[[Exception], None]) -> None:
        self.on = True
        self.stop: Callable[[], None] = lambda: None
        """Called outside the guard after each hook. It may end the script."""
        self._failed = failed
        self._inside: int | None = None
        # A fork copies the lock as it is, and the thread that holds it may not exist in the child.
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        Guard._lock, self._inside = threading.RLock(), None

    def perform(self, action: Callable[..., Any], *args: Any) -> Any:
        return action(*args)

    def run(self, action: Callable[..., Any], *args: Any) -> Any:
        """Does nothing once the recorder has failed, or when our own code is what set the hook off."""
        if not self.on or self._inside == threading.get_ident():
            return None
        with self._lock:
            try:
                self._inside = threading.get_ident()
                return self.perform(action, *args) if self.on else None
            except Exception as error:
                self._fail(error)
                return None
            finally:
                self._inside = None

    def run_unlocked(self, action: Callable[..., None], *args: Any) -> None:
        """For what is done thousands of times in an update, computes nothing, and touches only this thread's state."""
        if self.on and self._inside != threading.get_ident():
            try:
                action(*args)
            except Exception as error:
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        if _from_a_signal_handler(error):
            raise error
        self.on = False
        with contextlib.suppress(Exception):
            self._failed(error)

    def call(self, hook: Callable[..., Hook], original: Any, args: Any, kwargs: Any) -> Any:
        begun = self.run(_begin, hook, args, kwargs)
        self.stop()
        if begun is None:
            return original(*args, **kwargs)
        steps, instead = begun
        try:
            if isinstance(instead, BaseException):
                raise instead
            if instead is not None:
                args, kwargs = instead
            result = original(*args, **kwargs)
        except BaseException:
            self.run(steps.close)
            raise
        replaced = self.run(_resume, steps, result)
        self.stop()
        return result if replaced is None else replaced

    def wrapper(self, original: Any, hook: Callable[..., Hook]) -> Callable[..., Any]:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return self.call(hook, original, args, kwargs)

        return wrapper

    def wrap(self, owner: Any, name: str, hook: Callable[..., Hook], *aliases: Any) -> None:
        """Put `hook` round `owner.name`, there and in each of `aliases` that has the same function.

        It may yield `Arguments`, or an exception to raise in place of the call, and may return another result.
        """
        original = getattr(owner, name, None)
        if original is None:
            return
        wrapper = self.wrapper(original, hook)
        for place in (owner, *aliases):
            if getattr(place, name, None) is original:
                setattr(place, name, wrapper)
