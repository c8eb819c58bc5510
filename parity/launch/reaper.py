"""Starts a command, adopts every process that it orphans, and ends them all, even if Parity dies of SIGKILL.

Usage: reaper.py SOCKET. It is run as a script, with the standard library alone. Both ways, the socket carries lines of
JSON. Parity sends the `Orders`, then lists of the processes that it has seen, and at last null to have them killed.
The answers are the command's process id, or why it has none, and then its exit status.
"""

import ctypes
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypedDict

PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SECONDS_TO_DIE = 10


class Orders(TypedDict):
    words: list[str]
    env: dict[str, str]
    cwd: str | None
    orphaned: int
    """If Parity dies, the processes get this signal and `grace` seconds, and then the `scratch` folders go."""
    grace: float
    scratch: list[str]


def prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))


def send(channel: socket.socket, message: object) -> None:
    with suppress(OSError):
        channel.sendall(f"{json.dumps(message)}\n".encode())


def signal_once(group: int, pids: list[int], number: int) -> None:
    """To the group, and to those that have left it, as torchrun's ranks do. A second signal could cut a save short."""
    with suppress(OSError):
        os.killpg(group, number)
    for pid in pids:
        with suppress(OSError):
            if os.getpgid(pid) != group:
                os.kill(pid, number)


def discard(folder: str | os.PathLike[str]) -> None:
    """Removes a folder of ours, though an overlay or a script has left parts of it that cannot be entered."""
    for parent, names, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            if not os.path.islink(path):
                with suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
            children.setdefault(int(file.read().rpartition(b")")[2].split()[1]), []).append(int(pid))
    found = [os.getpid()]
    for parent in found:
        found += children.pop(parent, [])
    return found[1:]


def _reap(command: int, channel: socket.socket) -> None:
    """Returns once there is no child left, which for a subreaper means no descendant."""
    with suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == command:
                send(channel, os.waitstatus_to_exitcode(status))


def _kill(group: int, family: Callable[[], list[int]], reaping: threading.Thread) -> None:
    """Again and again, since one may fork as we list them."""
    deadline = time.monotonic() + _SECONDS_TO_DIE
    signal_once(group, family(), signal.SIGKILL)
    while reaping.is_alive() and time.monotonic() < deadline:
        signal_once(group, family(), signal.SIGKILL)
        reaping.join(0.02)


def main(descriptor: str) -> None:
    channel = socket.socket(fileno=int(descriptor))
    channel.set_inheritable(False)
    messages = map(json.loads, channel.makefile())
    orders: Orders = next(messages)
    prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        command = subprocess.Popen(
            orders["words"], env=orders["env"], cwd=orders["cwd"], close_fds=False, start_new_session=True
        )
    except OSError as error:
        send(channel, error.strerror)
        return
    # A scheduler signals every process of a job, and we must outlast the command.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    send(channel, command.pid)
    reaping = threading.Thread(target=_reap, args=(command.pid, channel), daemon=True)
    reaping.start()
    seen: list[int] = []
    family = _descendants if sys.platform == "linux" else lambda: seen
    with suppress(OSError, ValueError):  # Parity has died, perhaps in the middle of a line.
        for message in messages:
            if message is None:
                return _kill(command.pid, family, reaping)
            seen = message
    signal_once(command.pid, family(), orders["orphaned"])
    reaping.join(orders["grace"])
    _kill(command.pid, family, reaping)
    for folder in orders["scratch"]:
        discard(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
