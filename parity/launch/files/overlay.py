"""Runs a command behind overlay mounts, which send its writes to a layer of its own. Linux only, and needs no root.

Usage: overlay.py PLAN [COMMAND...]. With no command it only tries the mounts. It is run as a script, with the standard
library alone, since a process that has started a thread cannot enter a user namespace.
"""

import ctypes
import json
import os
import re
import shutil
import signal
import stat
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import TypedDict

INSIDE = "inside"
"""A folder in the layer that only a process in the view can see."""
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_RDONLY, _REMOUNT, _BIND, _MOVE, _REC, _UNBINDABLE, _SLAVE = 1, 32, 1 << 12, 1 << 13, 1 << 14, 1 << 17, 1 << 19
_SYSTEM = ("/proc", "/sys", "/dev", "/run")
_MAX_ENTRIES, _MAX_BYTES = 20_000, 256 << 20


class MountPlan(TypedDict):
    layer: str
    """Takes the writes: for each mount, a folder with its `upper` files and a link `at` to where it is mounted."""
    cwd: str
    real: list[str]
    """Folders in which writes are real."""
    covered: list[str]
    """Folders inside those in which they are not."""
    likely: list[str]
    """Where it may well write."""
    given: dict[str, str | None]
    """Paths that it finds as copies of others, or does not find. Folders come before what they hold."""


def within(path: str, *folders: str) -> bool:
    return any(f"{path}/".startswith(os.path.join(folder, "")) for folder in folders)


def put(source: str | None, target: str) -> None:
    """Replaces whatever is at `target`, in a view. A folder is made without its contents, unless one is there."""
    target = target.rstrip("/")
    is_folder = source and stat.S_ISDIR(os.lstat(source).st_mode)
    if os.path.isdir(target) and not os.path.islink(target):
        if not is_folder:
            shutil.rmtree(target, ignore_errors=True)
    elif os.path.lexists(target):
        os.remove(target)
    if is_folder:
        os.makedirs(target, exist_ok=True)
    elif source:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        shutil.copy2(source, target, follow_symlinks=False)


def _call(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def _mount(source: str, target: str, flags: int = 0, kind: str = "", options: str = "") -> None:
    _call("mount", os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), options.encode())


def _handle(path: str) -> str:
    """A name with no comma or colon, which would split a mount's options."""
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def _mount_types() -> dict[str, str]:
    with open("/proc/self/mountinfo", "rb") as file:
        rows = [line.split() for line in file]
    places = (re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), row[4]) for row in rows)
    return {os.fsdecode(place): row[row.index(b"-") + 1].decode() for place, row in zip(places, rows, strict=True)}


def _sockets() -> list[str]:
    """A connection through an overlay is refused, so these are bound in: a database's, or that of CUDA's MPS."""
    with suppress(OSError), open("/proc/net/unix", errors="surrogateescape") as file:
        paths = map(os.path.realpath, set(re.findall(r" (/.*)", file.read())))
        return [path for path in paths if not (os.path.isfile(path) or os.path.isdir(path))]
    return []


def _of_other_owners(places: list[str]) -> Iterator[str]:
    """Folders and files in and above `places` that we may write, though their owner or their group is not ours."""
    waiting, left = deque(places), _MAX_ENTRIES
    while waiting:
        path = waiting.popleft()
        with suppress(OSError):
            found = os.lstat(path)
            is_foreign = (found.st_uid, found.st_gid) != (os.geteuid(), os.getegid())
            if path in places or (is_foreign and os.access(path, os.W_OK)):
                yield path
            if stat.S_ISDIR(found.st_mode) and left > 0:
                names = os.listdir(path)[:left]
                waiting += (os.path.join(path, name) for name in names)
                left -= len(names)


class _Root:
    """A second tree of mounts, with an overlay wherever the first can be written."""

    def __init__(self, plan: MountPlan, foreign: list[str]) -> None:
        self.plan, self.foreign, self.types = plan, foreign, _mount_types()
        self.memory, self.bytes_left = f"{plan['layer']}/memory", _MAX_BYTES
        stage = f"{self.memory}/stage"
        self.path = f"{stage}/root"
        self.devices: set[int] = set()
        """Of our overlays."""
        for folder in (self.memory, stage):
            os.mkdir(folder)
            _mount("tmpfs", folder, kind="tmpfs")
        _mount("", stage, _UNBINDABLE)  # Or binding the run folder would take this whole tree along.
        os.mkdir(self.path)

    def cover(self, path: str) -> None:
        inner = [place for place in self.types if place != path and within(place, path)]
        if path in _SYSTEM and path in self.types:
            _mount(path, self.path + path, _BIND | _REC)
            return
        if self.types.get(path) == "autofs" or os.statvfs(path).f_flag & os.ST_RDONLY:
            _mount(path, self.path + path, _BIND | _REC)
        else:
            try:
                self._whole(path)
            except OSError:
                # In a user namespace, the kernel refuses a lower layer that has a mount anywhere inside it.
                if inner and os.access(path, os.R_OK):
                    self._piece_by_piece(path)
                    return
                self._read_only(path)
        for place in inner:
            if not within(os.path.dirname(place), *inner):
                self._cover_if_reachable(place)

    def _cover_if_reachable(self, path: str) -> None:
        with suppress(OSError):  # Such as another user's, or a stale one. What is left in its place is empty.
            self.cover(path)

    def _read_only(self, path: str) -> None:
        _mount(path, self.path + path, _BIND | _REC)
        # A user namespace may not drop the flags that the mount came with.
        locked = os.statvfs(path).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
        try:
            _mount("", self.path + path, _BIND | _REMOUNT | _RDONLY | locked)
        except OSError as error:
            sys.exit(f"error: cannot keep {path} from being written ({error.strerror})")

    def _stand_in(self, path: str, target: str) -> bool:
        """Makes an empty folder, or a copy of a link or of a small file that can be written. True for a copy."""
        found = os.lstat(path)
        is_small = stat.S_ISREG(found.st_mode) and found.st_size <= self.bytes_left // 4
        copies = stat.S_ISLNK(found.st_mode) or (is_small and os.access(path, os.W_OK) and not within(path, "/usr"))
        if copies or stat.S_ISDIR(found.st_mode):
            put(path, target)
        self.bytes_left -= found.st_size if copies else 0
        return copies

    def _overlay(self, path: str, lowers: list[str]) -> None:
        # DataLoader workers and NCCL pass tensors through /dev/shm, which must stay in memory.
        folder = tempfile.mkdtemp(dir=self.memory if path == "/dev/shm" else self.plan["layer"])
        for part in ("upper", "work"):
            os.mkdir(f"{folder}/{part}")
        os.symlink(path, f"{folder}/at")
        upper, work, *below = handles = list(map(_handle, [f"{folder}/upper", f"{folder}/work", *lowers]))
        try:
            options = f"upperdir={upper},workdir={work},lowerdir={':'.join(below)},userxattr,index=off,volatile"
            _mount("overlay", self.path + path, kind="overlay", options=options)
        finally:
            for handle in handles:
                os.close(int(os.path.basename(handle)))
        self.devices.add(os.stat(self.path + path).st_dev)

    def _whole(self, path: str) -> None:
        """The kernel cannot copy up a file whose owner or group our namespace does not map, so it gets a stand-in."""
        stand_ins = tempfile.mkdtemp(dir=self.memory)  # Not on disk, where one lower layer would lie inside the other.
        for each in self.foreign:
            with suppress(OSError):
                if each != path and within(each, path):
                    self._stand_in(each, os.path.join(stand_ins, os.path.relpath(each, path)))
        self._overlay(path, [stand_ins, path] if os.listdir(stand_ins) else [path])

    def _piece_by_piece(self, path: str) -> None:
        """An overlay of a folder of stand-ins, with a mount on each that is not a copy."""
        stand_ins, mounted = tempfile.mkdtemp(dir=self.memory), []
        for name in os.listdir(path):
            with suppress(OSError):
                if not self._stand_in(entry := os.path.join(path, name), target := os.path.join(stand_ins, name)):
                    mounted.append(entry)
                    if not os.path.isdir(target):
                        os.close(os.open(target, os.O_CREAT))
        self._overlay(path, [stand_ins])
        for entry in mounted:
            self._cover_if_reachable(entry)

    def enter(self) -> None:
        plan = self.plan
        self.cover("/")
        with suppress(OSError):  # Better as it is than read-only.
            self._whole("/dev/shm")
        for path in (place for place in self.types if within(place, "/run/media")):
            self._cover_if_reachable(path)
        if within(plan["cwd"], *_SYSTEM):
            self.cover(plan["cwd"])
        if os.stat(self.path + plan["cwd"]).st_dev not in self.devices and os.access(plan["cwd"], os.W_OK):
            raise OSError(0, "no overlay can be mounted on the working directory")
        for path in (*plan["real"], *_sockets()):
            with suppress(FileNotFoundError, PermissionError):
                _mount(path, self.path + path, _BIND | _REC)
        for path in plan["covered"]:
            self.cover(path)
        # A script that walks its folder would come upon the layer, and copy its own copies for ever.
        _mount("tmpfs", self.path + plan["layer"], kind="tmpfs")
        os.mkdir(f"{self.path}{plan['layer']}/{INSIDE}")
        os.chdir(self.path)
        _mount(".", "/", _MOVE)  # After a plain chroot, the command could make no namespace of its own.
        os.chroot(".")
        for path, source in plan["given"].items():
            if any(within(real, path) for real in plan["real"]):  # To remove it would reach through the mount.
                continue
            folder = os.path.dirname(path.rstrip("/"))
            while not os.path.isdir(folder):
                folder = os.path.dirname(folder)
            if os.stat(folder).st_dev in self.devices:  # Anywhere else, it would be the user's own file.
                put(source, path)
            elif source:
                raise OSError(0, f"no overlay can be mounted on {folder}")
        os.chdir(plan["cwd"])


def _enter(plan: MountPlan) -> None:
    foreign, user, group = [], os.geteuid(), os.getegid()
    try:
        _call("unshare", _CLONE_NEWNS)
    except OSError:
        foreign = list(_of_other_owners(plan["likely"]))
        _call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    _mount("", "/", _REC | _SLAVE)  # Or our mounts could spread to the rest of the machine.
    _Root(plan, foreign).enter()


def main(path: str, *words: str) -> None:
    with open(path) as file:
        plan = json.load(file)
    try:
        _enter(plan)
    except OSError as error:
        sys.exit(f"error: cannot isolate it ({error.strerror})")
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        if words:
            os.execv(words[0], words)
    except OSError as error:
        sys.exit(f"error: cannot start {words[0]}: {error.strerror}")


if __name__ == "__main__":
    main(*sys.argv[1:])
