"""What every command line shares: parsing, the output options, JSON output and exit statuses."""

import math
import os
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import tyro

from parity.console import say
from parity.errors import RunFailed, UsageError
from parity.storage import to_json

T = TypeVar("T")
Positional = Annotated[T, tyro.conf.Positional]
Flat = Annotated[T, tyro.conf.arg(name="")]
"""A group of options whose flags carry no prefix."""


@dataclass(frozen=True)
class OutputOptions:
    """Where results go."""

    out: Path | None = None
    """The run folder. It must be new or empty. Default: the next free one under runs/."""
    json: bool = False
    """Print one JSON object on standard output, and nothing else."""
    timeout: float = 900
    """End a run that makes no progress for this many seconds."""

    def __post_init__(self) -> None:
        if not 0 < self.timeout < math.inf:
            raise UsageError(f"--timeout must be a number of seconds above 0, not {self.timeout}.")


def parse(kind: type[T], words: list[str], program: str) -> T:
    settings = (tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone)
    return tyro.cli(kind, args=words, prog=program, config=settings)


def split_at_dashes(words: list[str]) -> tuple[list[str], list[str] | None]:
    """Our own options, and the user's command after `--`."""
    if "--" not in words:
        return words, None
    return words[: words.index("--")], words[words.index("--") + 1 :]


def print_json(value: Any) -> None:
    print(to_json(value), flush=True)


def _terminate(number: int, frame: object) -> None:
    raise SystemExit(128 + number)


def guarded(command: Callable[[list[str]], int], words: list[str], rank: int | None = None) -> int:
    """Run a command, and turn each expected failure into one message and its exit status."""
    if rank is None:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, _terminate)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # Closed by the caller.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = command(words)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        say("Interrupted.")
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UsageError, RunFailed, OSError) as error:
        say(f"error: {error}")
        failed = isinstance(error, RunFailed)
        if "--json" in split_at_dashes(words)[0] and not rank:
            print_json({"schema": 1, "verdict": "inconclusive" if failed else None, "error": str(error)})
        return 3 if failed else 2
    except Exception:  # Python's own status would be 1, which means `diverged`.
        say(f"{traceback.format_exc()}error: Parity itself failed. Please report this.")
        return 3
