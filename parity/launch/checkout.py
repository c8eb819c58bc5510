"""A side that runs at some commit of a git repository, and the proof that its code came from there."""

import os
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from parity.console import some
from parity.errors import UsageError
from parity.record.imports import INSTALLED


def git(folder: Path, *words: str, **env: str) -> str:
    """Its output. No call of ours changes the user's repository."""
    # A hook's own variables would point every command at the user's index.
    inherited = {
        name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
    }
    try:
        done = subprocess.run(
            ["git", "-C", str(folder), *words],
            env=inherited | {"GIT_OPTIONAL_LOCKS": "0"} | env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except OSError as error:
        raise UsageError(f"cannot run git: {error.strerror}.") from None
    if done.returncode:
        raise UsageError(f"git {words[0]} failed in {folder}: {os.fsdecode(done.stderr).strip()[-300:]}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def state_of(folder: Path) -> tuple[str | None, bool]:
    """The commit that is checked out, if any, and whether tracked files differ from it."""
    try:
        return git(folder, "rev-parse", "HEAD"), bool(git(folder, "status", "--porcelain", "--untracked-files=no"))
    except UsageError:
        return None, False


@dataclass(frozen=True)
class Checkout:
    root: Path
    tracked: frozenset[str]
    """In the working tree or at the commit, relative to the root."""
    commit: str | None = None
    """None for the working tree."""
    given: dict[str, str | None] = field(default_factory=dict)
    """What turns the working tree into that commit, in a view: paths, each with the commit's file or None."""

    def _packages(self) -> dict[str, set[str]]:
        """The project's top-level packages, each with its files."""
        packages = {}
        for init in (Path(name) for name in self.tracked if Path(name).name == "__init__.py" and "/" in name):
            if str(init.parent.parent / init.name) not in self.tracked:
                inside = f"{init.parent}/"
                files = (name for name in self.tracked if name.startswith(inside) and name.endswith(".py"))
                packages[init.parent.name] = {name.removeprefix(inside) for name in files}
        return packages

    def _is_installed_copy(self, name: str, file: Path, packages: dict[str, set[str]]) -> bool:
        """Another package may well have the same name, but not the same files, or this tree as its source."""
        site = file.parent.parent if file.name == "__init__.py" else file.parent
        for origin in site.glob("*.dist-info/direct_url.json"):
            owns = f"\n{file.relative_to(site)}," in f"\n{origin.with_name('RECORD').read_text()}"
            if owns and f'"{self.root.as_uri()}"' in origin.read_text():
                return True
        files = packages.get(name, set()) if file.name == "__init__.py" else set()
        theirs = {str(path.relative_to(file.parent)) for path in file.parent.rglob("*.py")} if files else set()
        return len(files & theirs) > len(files | theirs) / 2

    def judge(
        self, processes: list[dict[str, str]], reached: set[str], bypassed: list[str] | None
    ) -> tuple[list[str], list[str]]:
        """What spoils the comparison, and what it does not cover.

        `processes` has the files of each one's modules, `reached` what they read in the repository, and `bypassed`
        the working tree's files that were opened in place of the commit's, if that is known.
        """
        if not processes:
            return ["which code it imported, since none of its processes said so at exit"], []
        wrong, unseen, used, packages = [], [], set(reached), self._packages()
        for name, file in sorted({(name, file) for modules in processes for name, file in modules.items()}):
            if Path(file).is_relative_to(self.root) and not INSTALLED.match(file):
                used.add(file)
            elif name.isidentifier() and self._is_installed_copy(name, Path(file), packages):
                wrong.append(f"its own code, as it imported {name} from an installed copy; pip install -e would do")
        if not self.commit:
            return wrong[:2], []
        for name in (os.path.relpath(path, self.root) for path in bypassed or ()):
            wrong += [f"its own files, as {name} was read from the working tree"] if name in self.tracked else []
        if bypassed is None:
            unseen.append("any file of the working tree that native code read by its whole path")
        names = (os.path.relpath(path, self.root) for path in used if os.path.isfile(path) and "/_parity/" not in path)
        passed_over = re.compile(r"\.git/|.*\.pyc$|(.*/)?lib/python\d")  # An environment may be in the repository.
        if untracked := sorted(name for name in names if name not in self.tracked and not passed_over.match(name)):
            unseen.append(f"how {some(untracked)} came about, which git does not track and both sides are given")
        return wrong[:2], unseen
