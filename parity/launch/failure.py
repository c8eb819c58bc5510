"""Finds the error that ended a job in its log."""

import re
import shutil
import signal
from pathlib import Path

from parity.console import clipped
from parity.trace.secrets import masked

_ERROR = re.compile(
    r"^(?:\[rank(\d+)\]: ?)?((?:[\w.]*(?:Error|Exception|Failed|Interrupt)\b|error|\S*python[\d.]*): ?.*|\w+Error)$",
    re.M,
)
_ROOT_CAUSE = re.compile(r"Root Cause.*?rank\s*: (\d+).*?exitcode\s*: (-?\d+)", re.S)
# What the other ranks and the launcher say once one rank has gone.
_ECHOES = re.compile(r"ChildFailedError|SignalException|Connection (closed|reset) by peer|ProcessRaisedException")
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def _ending(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
    return f"was killed by {name}" + (", perhaps for want of memory" if -status == signal.SIGKILL else "")


def error_class(log: str) -> str | None:
    errors = [match[2] for match in _ERROR.finditer(_COLOURS.sub("", log)) if not _ECHOES.search(match[2])]
    found = re.match(r"[\w.]+", errors[-1]) if errors else None
    return found[0] if found else None


def explain(log: str, status: int, folder: Path, secrets: list[str]) -> str:
    log = _COLOURS.sub("", log)
    errors = [match for match in _ERROR.finditer(log) if not _ECHOES.search(match[2])]
    who = ""
    if root := _ROOT_CAUSE.search(log):
        who, status = f"rank {root[1]} ", int(root[2])
        errors = [match for match in errors if match[1] == root[1]] or errors
    # Without torchrun's word for it, a kill may be Lightning's launcher answering another rank's error.
    if errors and not (root and status in (-signal.SIGKILL, -signal.SIGSEGV)):
        rank, message = errors[-1].groups()
        message = masked(re.sub("^(RunFailed|UsageError|error): ", "", message[:4000]), secrets)
        message = clipped(message, 400).rstrip(". ")
        return f"{f'rank {rank} ' if rank else who}failed: {message}"
    full = " (the disk is full)" if shutil.disk_usage(folder).free < 1 << 16 else ""
    return f"{who}{_ending(status)}{full}"
