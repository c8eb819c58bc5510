"""The tree that a side is to run from, and the proof that it imported its code from there."""

import filecmp
import os
from dataclasses import dataclass
from pathlib import Path

from parity.console import some


@dataclass(frozen=True)
class Checkout:
    root: Path
    """The user's own."""
    tree: Path
    """The same, or a copy at another commit."""
    tracked: frozenset[str]
    """In either, relative to the root."""
    commit: str | None = None

    def in_the_tree(self, path: str) -> str:
        """Where the copy has this file of the user's."""
        return str(self.tree / Path(path).relative_to(self.root)) if Path(path).is_relative_to(self.root) else path

    def _relative(self, path: Path) -> str:
        return str(path.relative_to(self.tree if path.is_relative_to(self.tree) else self.root))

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

    def judge(self, processes: list[dict[str, str]], reached: set[str]) -> tuple[list[str], list[str]]:
        """What spoils the comparison, and what it does not cover.

        `processes` has the files of each one's modules, and `reached` what a copy has read, in either tree.
        """
        if not processes:
            return ["which code it imported, since none of its processes said so at exit"], []
        wrong, untracked, packages = [], [], self._packages()
        for name, file in sorted({(name, Path(file)) for modules in processes for name, file in modules.items()}):
            if "-packages" in str(file) or not file.is_relative_to(self.root):
                if (
                    name.isidentifier()
                    and not file.is_relative_to(self.tree)
                    and self._is_installed_copy(name, file, packages)
                ):
                    wrong.append(f"its own code, as it imported {name} from an installed copy; pip install -e would do")
            elif self.tree != self.root and not file.is_relative_to(self.tree):
                relative = str(file.relative_to(self.root))
                if relative in self.tracked:
                    wrong.append(f"its own code, as it imported {relative} from the working tree")
                elif "_parity" not in file.parts and f"{os.sep}lib{os.sep}python" not in str(file):
                    untracked.append(relative)
        for path in map(Path, sorted(reached)):
            relative = self._relative(path)
            if relative not in self.tracked and (self.root / relative).is_file() and "_parity" not in path.parts:
                untracked += [] if path.suffix == ".pyc" or relative.startswith(".git/") else [relative]
            if relative not in self.tracked or path.is_relative_to(self.tree):
                continue
            mine, theirs = self.tree / relative, self.root / relative
            if not (mine.is_file() and theirs.is_file() and filecmp.cmp(mine, theirs, shallow=False)):
                wrong.append(f"its own files, as it read {relative} from the working tree")
        unseen = (
            [f"how {some(sorted(set(untracked)))} came about, which git does not track and both sides are given"]
            if untracked
            else []
        )
        return wrong[:2], unseen
