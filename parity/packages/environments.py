"""Builds a folder with only the packages that must change, to lay over an environment that is itself never touched."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename
from uv import find_uv_bin

from parity.console import say
from parity.errors import UsageError
from parity.packages.indexes import configured
from parity.storage import atomically, cache_folder, cached, file_digest, text_digest

_UNREACHABLE = re.compile(
    r"Failed to fetch|error sending request|dns error|Connection refused|timed out|Network connectivity", re.I
)
_LIST = """
import importlib.metadata as m, json
print(json.dumps([[d.metadata["Name"], d.version, d.requires or []] for d in m.distributions() if d.metadata["Name"]]))
"""


class Uninstallable(UsageError):
    """These versions do not exist, conflict, or cannot be built here."""


@dataclass(frozen=True)
class Environment:
    folder: Path | None = None
    """None where the current environment already is what was asked for."""
    asked: dict[str, str] = field(default_factory=dict)
    """The version that each named package resolved to."""


def interpreter_of(words: list[str]) -> str:
    """The Python that a command runs: itself, or the one that its first line names. Otherwise ours."""
    if Path(words[0]).name == "env":
        program = next((word for word in words[1:] if "=" not in word and not word.startswith("-")), "")
        words = [shutil.which(program) or sys.executable]
    with open(words[0], "rb") as file:
        first = file.readline(512).decode(errors="replace")
    for candidate in (words[0], first[2:].strip() if first.startswith("#!") else ""):
        if Path(candidate).name.startswith("python") and os.path.isfile(candidate):
            return candidate
    return sys.executable


@cache
def _installed(python: str) -> dict[str, tuple[str, list[str]]]:
    listing = subprocess.run([python, "-c", _LIST], capture_output=True, text=True, cwd="/")
    if listing.returncode:
        raise UsageError(f"cannot list the packages of {python}: {listing.stderr.strip()[-200:]}")
    return {canonicalize_name(name): (version, needs) for name, version, needs in reversed(json.loads(listing.stdout))}


def _requirement(spec: str) -> Requirement:
    try:
        if spec.endswith(".whl") and os.path.isfile(spec):
            return Requirement(f"{parse_wheel_filename(Path(spec).name)[0]} @ {Path(spec).absolute().as_uri()}")
        return Requirement(spec)
    except (InvalidRequirement, ValueError):
        raise UsageError(f"{spec!r} is not a requirement such as lightning==2.5.6, or a wheel file.") from None


def _uv(python: str, specs: list[str], *flags: str) -> str:
    indexes = configured()
    words = [
        find_uv_bin(),
        "pip",
        "install",
        "--color=never",
        f"--python={python}",
        *indexes.uv_flags(),
        *flags,
        "--",
        *specs,
    ]
    done = subprocess.run(
        words, capture_output=True, text=True, stdin=subprocess.DEVNULL, env=os.environ | indexes.uv_env()
    )
    if done.returncode:
        lines = [line for line in done.stderr.splitlines() if not line.startswith(("Using ", "warning", "Resolved"))]
        said = " ".join(re.sub("[×╰─▶├│]", " ", " ".join(lines)).split()).removeprefix("error: ")[:700]
        if _UNREACHABLE.search(done.stderr):
            raise UsageError(f"cannot reach the package index: {said}")
        raise Uninstallable(f"cannot install {' '.join(specs[:4])}: {said}")
    return done.stderr


def _changes(python: str, specs: list[str], newest: list[str]) -> dict[str, str]:
    """What installing `specs` would add or replace, as pinned requirements. uv keeps all that already fits."""
    flags = ["--dry-run", "--break-system-packages", *(f"--upgrade-package={name}" for name in newest)]
    found = re.findall(r"^ [+~] ([\w.-]+)(==\S+| @ \S+)", _uv(python, specs, *flags), re.M)
    return {canonicalize_name(name): name + pin for name, pin in found}


def _broken_by(changes: dict[str, str], python: str) -> list[str]:
    """Installed packages whose own requirements the changes would break."""

    def broken(need: str) -> bool:
        try:
            wanted = Requirement(need)
        except InvalidRequirement:
            return False
        version = changes.get(canonicalize_name(wanted.name), "").partition("==")[2]
        applies = wanted.marker is None or wanted.marker.evaluate({"extra": ""})
        return bool(version) and applies and not wanted.specifier.contains(version, prereleases=True)

    others = (item for item in _installed(python).items() if item[0] not in changes and item[0] != "training-parity")
    return [name for name, (_, needs) in others if any(map(broken, needs))]


def _resolve(python: str, wanted: list[Requirement]) -> dict[str, str]:
    specs, names = list(map(str, wanted)), [canonicalize_name(requirement.name) for requirement in wanted]
    newest = [requirement.name for requirement in wanted if not _pinned(requirement)]
    changes = _changes(python, specs, newest)
    if dependents := _broken_by(changes, python):
        try:
            mended = _changes(python, specs + dependents, newest)
            changes = changes if "torch" in mended else mended
        except Uninstallable:
            say(f"Note: {', '.join(dependents)} may not work beside {' '.join(specs)}.")
    if "torch" in changes and "torch" not in names:
        have = _installed(python).get("torch", ["none"])[0]
        raise Uninstallable(
            f"{' '.join(specs)} conflicts with the installed torch ({have}). To change torch too, name it."
        )
    return changes


def _pinned(requirement: Requirement) -> bool:
    return any(rule.operator in ("==", "===") and "*" not in rule.version for rule in requirement.specifier)


def _wants_pkg_resources(folder: Path) -> bool:
    """Old releases import it without declaring it, and setuptools no longer ships it."""
    pattern = re.compile(rb'^(import pkg_resources|from pkg_resources|\s*__import__\("pkg_resources"\))', re.M)
    return not (folder / "pkg_resources").exists() and any(pattern.search(f.read_bytes()) for f in folder.rglob("*.py"))


def _build(python: str, changes: dict[str, str], identity: object) -> Path:
    folder = cache_folder("environments") / text_digest(identity, sorted(changes.values()))[:20]
    with cached(folder) as scratch:
        if scratch:
            say(f"Installing {' '.join(changes.values())}")
            _uv(python, list(changes.values()), "--no-deps", f"--target={scratch}")
            if _wants_pkg_resources(scratch):
                _uv(python, ["setuptools<80"], "--no-deps", f"--target={scratch}")
    return folder


def _as_asked(wanted: Requirement, versions: dict[str, str], changes: dict[str, str]) -> str:
    """The version that is there. uv lets a project's overrides win over a request, and says nothing."""
    name = canonicalize_name(wanted.name)
    version, specifier = versions.get(name), wanted.specifier
    if wanted.url and wanted.url.endswith(".whl"):
        specifier = SpecifierSet(f"=={parse_wheel_filename(unquote(wanted.url.rpartition('/')[2]))[1]}")
    from_elsewhere = wanted.url and "==" in changes.get(name, "").partition(" @ ")[0]
    if version is None or from_elsewhere or not specifier.contains(version, prereleases=True):
        raise Uninstallable(
            f"{wanted} was asked for, but uv gives {f'{name} {version}' if version else 'none'}. "
            "Take it out of override-dependencies or UV_OVERRIDE for this run."
        )
    return version


def build_environment(specs: list[str], python: str) -> Environment:
    """A cached environment of pinned versions needs no network. A range is resolved afresh, to its newest release."""
    if not specs:
        return Environment()
    wanted, installed = list(map(_requirement, specs)), _installed(python)
    wheels = [file_digest(Path(spec)) for spec in specs if os.path.isfile(spec)]
    identity = python, sorted((name, version) for name, (version, _) in installed.items()), wheels
    resolved = cache_folder("environments") / f"{text_digest(identity, sorted(map(str, wanted)))[:20]}.json"
    if resolved.exists() and all(map(_pinned, wanted)):
        changes = json.loads(resolved.read_text())
    else:
        changes = _resolve(python, wanted)
    folder = _build(python, changes, identity) if changes else None
    versions = {name: version for name, (version, _) in installed.items()}
    for info in folder.glob("*.dist-info") if folder else ():
        name, _, version = info.stem.partition("-")
        versions[canonicalize_name(name)] = version
    applying = [each for each in wanted if each.marker is None or each.marker.evaluate()]
    asked = {canonicalize_name(each.name): _as_asked(each, versions, changes) for each in applying}
    with atomically(resolved) as scratch:
        scratch.write_text(json.dumps(changes))
    return Environment(folder, {str(name): version for name, version in asked.items()})
