"""Ends a job if Parity dies first, even of SIGKILL, and then tidies up after it. Run as a script, beside each job.

Usage: reaper.py SIGNAL SECONDS [COMMAND...]. Each line of input has the job's process group, and then its processes.
"""

import contextlib
import os
import signal
import sys
import time


def _alive(pid: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as file:
        return file.read().rpartition(")")[2].split()[0] != "Z"
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def signal_once(group: int, pids: list[int], number: int) -> None:
    """To the group, and to those that have left it, as torchrun's ranks do. A second signal could cut a save short."""
    with contextlib.suppress(OSError):
        os.killpg(group, number)
    for pid in pids:
        with contextlib.suppress(OSError):
            if os.getpgid(pid) != group:
                os.kill(pid, number)


def main(number: str, seconds: str, *afterwards: str) -> None:
    last = ""
    for line in sys.stdin:
        last = line
    if last.strip():
        group, *pids = map(int, last.split())
        signal_once(group, pids, int(number))
        deadline = time.monotonic() + float(seconds)
        while time.monotonic() < deadline:
            pids = list(filter(_alive, pids))
            try:
                os.killpg(group, 0)
            except OSError:
                if not pids:
                    break
            time.sleep(0.05)
        signal_once(group, pids, signal.SIGKILL)
    if afterwards:
        os.execv(afterwards[0], list(afterwards))


if __name__ == "__main__":
    main(*sys.argv[1:])
