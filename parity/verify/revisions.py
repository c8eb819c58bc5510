"""A command as another commit has it. It runs in a copy, so the user's checkout, index and branches are untouched."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from parity.errors import UsageError
from parity.launch.checkout import Checkout
from parity.launch.git import git
from parity.launch.process import Command
from parity.launch.sides import Side, command_side
from parity.storage import remove
from parity.verify.untracked import mirror

_MAX_NEIGHBOURS = 1000


def _listed(folder: Path, *words: str, **env: str) -> list[str]:
    return list(filter(None, git(folder, words[0], "-z", *words[1:], **env).split("\0")))


def _export(root: Path, commit: str, tree: Path) -> set[str]:
    """Returns the files that the commit tracks. The copy is a repository too, which borrows the user's objects."""
    tree.mkdir(parents=True, exist_ok=True)
    git(tree, "init", "--quiet", "--template=", f"--object-format={'sha1' if len(commit) == 40 else 'sha256'}")
    objects = root / git(root, "rev-parse", "--git-path", "objects")
    (tree / ".git/objects/info/alternates").write_text(f"{objects.resolve()}\n")
    (tree / ".git/HEAD").write_text(f"{commit}\n")
    with suppress(FileNotFoundError):
        shutil.copy(objects.with_name("shallow"), tree / ".git")
    # Through the user's repository, whose filters, such as Git LFS, know how to fill each file.
    index, plain = (
        {"GIT_INDEX_FILE": str(tree / ".git/index")},
        ("-c", "core.splitIndex=false", "-c", "core.hooksPath=/dev/null"),
    )
    git(root, *plain, "read-tree", "--no-sparse-checkout", commit, **index)
    git(root, *plain, "checkout-index", "--all", f"--prefix={tree}/", **index)
    tracked = set()
    for line in _listed(root, "ls-files", "--stage", **index):
        facts, _, name = line.partition("\t")
        mode, digest, _ = facts.split()
        if mode != "160000":
            tracked.add(name)
        elif (root / name / ".git").exists():  # A submodule that is checked out.
            tracked |= {f"{name}/{inner}" for inner in _export(root / name, digest, tree / name)}
    mirror(root, _listed(root, "ls-files", "--others", "--directory"), tree)
    return tracked


class Repository:
    def __init__(self, command: Command) -> None:
        self.cwd = (command.cwd or Path.cwd()).resolve()
        try:
            self.root = Path(git(self.cwd, "rev-parse", "--show-toplevel"))
        except UsageError as error:
            raise UsageError(f"comparing commits needs a git repository. {error}") from None
        self.tracked = frozenset(_listed(self.root, "ls-files", "--recurse-submodules"))

    def commit(self, revision: str) -> str:
        try:
            return git(self.root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
        except UsageError:
            shallow = git(self.root, "rev-parse", "--is-shallow-repository") == "true"
            hint = " This clone is shallow: fetch its history first." if shallow else ""
            raise UsageError(f"{revision!r} names no commit in {self.root}.{hint}") from None

    def title(self, commit: str) -> str:
        return git(self.root, "log", "--max-count=1", "--no-show-signature", "--format=%s", commit)

    def history(self, good: str, bad: str) -> list[str]:
        """From `good` to `bad` by first parents, so a merge stands for all that it brought."""
        after_good = set(git(self.root, "rev-list", "--ancestry-path", f"{good}..{bad}").split())
        if not after_good:
            raise UsageError(f"--good ({good[:10]}) must be an ancestor of --bad ({bad[:10]}).")
        line = git(self.root, "rev-list", "--first-parent", "--reverse", f"{good}..{bad}").split()
        return [good, *(commit for commit in line if commit in after_good)]

    def working_tree(self, command: Command) -> Side:
        side = command_side(command)
        return replace(
            side, label=f"{side.label} (working tree)", checkout=Checkout(self.root, self.root, self.tracked)
        )

    @contextmanager
    def at(self, commit: str, name: str, command: Command, out: Path) -> Iterator[Side]:
        place = out.resolve() / "checkouts" / commit[:12]
        tree = place / self.root.name
        try:
            tracked = self.tracked | _export(self.root, commit, tree)
            with suppress(PermissionError):  # So that ../data is there too.
                for neighbour, _ in zip(self.root.parent.iterdir(), range(_MAX_NEIGHBOURS), strict=False):
                    if neighbour != self.root:
                        (place / neighbour.name).symlink_to(neighbour)
            cwd = tree / self.cwd.relative_to(self.root)
            cwd.mkdir(parents=True, exist_ok=True)
            moved = command_side(
                replace(command, words=[self._moved(word, tree, tracked) for word in command.words], cwd=cwd)
            )
            side = command_side(command)
            checkout = Checkout(self.root, tree, frozenset(tracked), commit)
            yield replace(side, label=f"{side.label} ({name})", command=moved.command, checkout=checkout)
        finally:
            remove(place)
            with suppress(OSError):
                place.parent.rmdir()

    def _moved(self, word: str, tree: Path, tracked: frozenset[str]) -> str:
        """A word that names a tracked file by its whole path, by itself or after an equals sign."""
        option, equals, path = word.rpartition("=")
        if not os.path.isabs(path):
            return word
        inside = os.path.relpath(Path(path).parent.resolve() / Path(path).name, self.root)
        is_tracked = inside in tracked or inside == "." or any(name.startswith(f"{inside}/") for name in tracked)
        return f"{option}{equals}{tree / inside}" if is_tracked else word
