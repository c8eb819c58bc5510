"""A command as another commit has it. Its view has that commit's files at the working tree's own paths."""

import filecmp
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from parity.errors import UsageError
from parity.launch.checkout import Checkout, git
from parity.launch.files.views import Changes
from parity.launch.process import Command
from parity.launch.sides import Side, command_side
from parity.storage import remove

_SUBMODULE = "160000"


def _listed(folder: Path, *words: str, **env: str) -> list[str]:
    return list(filter(None, git(folder, words[0], "-z", *words[1:], **env).split("\0")))


def _holds(repository: Path, commit: str) -> bool:
    with suppress(UsageError):
        git(repository, "cat-file", "-e", f"{commit}^{{tree}}", GIT_DIR=str(repository))
        return True
    return False


def _submodule(repository: Path, work: Path, commit: str, path: str, wanted: str, spare: Path) -> Path | None:
    """The git folder that holds the `wanted` commit of a submodule. None if the user has not checked it out."""
    places = [Path(git(work / path, "rev-parse", "--absolute-git-dir"))] if (work / path / ".git").exists() else []
    with suppress(UsageError):  # One that has moved since is still kept under its name.
        for entry in git(repository, "config", "-z", "--blob", f"{commit}:.gitmodules", "--list").split("\0"):
            key, _, value = entry.partition("\n")
            if key.endswith(".path") and value == path:
                places.append(repository / "modules" / key.removeprefix("submodule.").removesuffix(".path"))
    places = [place for place in places if place.is_dir()]
    if found := next((place for place in places if _holds(place, wanted)), None):
        return found
    if not places:
        return None
    try:  # A shallow one lacks its past, which is fetched into a folder of ours.
        url = git(places[0], "config", "--file", "config", "remote.origin.url")
        git(spare.parent, "init", "--quiet", "--bare", "--template=", str(spare))
        git(spare, "fetch", "--quiet", "--depth=1", "--", url, wanted, GIT_TERMINAL_PROMPT="0")
    except UsageError:
        raise UsageError(
            f"the submodule {path} lacks its commit {wanted[:10]}, which could not be fetched. Fetch its history first."
        ) from None
    return spare


def _export(repository: Path, work: Path, commit: str, tree: Path, index: Path) -> set[str]:
    """Writes a commit's files into `tree`, from the git folder of `work`, and returns their names."""
    tree.mkdir(parents=True, exist_ok=True)
    # The user's git folder has the filters, such as Git LFS. With an empty work tree, .gitattributes is the commit's.
    env = {"GIT_DIR": str(repository), "GIT_WORK_TREE": str(tree), "GIT_INDEX_FILE": str(index)}
    plain = "-c", "core.splitIndex=false", "-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false"
    git(tree, *plain, "read-tree", "--no-sparse-checkout", commit, **env)
    git(tree, *plain, "checkout-index", "--all", **env)
    tracked = set()
    for number, line in enumerate(_listed(tree, "ls-files", "--stage", **env)):
        facts, _, name = line.partition("\t")
        mode, digest, _ = facts.split()
        own = index.with_name(f"{index.name}-{number}")
        if mode != _SUBMODULE:
            tracked.add(name)
        elif inner := _submodule(repository, work, commit, name, digest, own.with_suffix(".git")):
            tracked |= {f"{name}/{each}" for each in _export(inner, work / name, digest, tree / name, own)}
    return tracked


def _is_same(mine: Path, theirs: Path) -> bool:
    if mine.is_symlink() or theirs.is_symlink():
        return mine.is_symlink() and theirs.is_symlink() and mine.readlink() == theirs.readlink()
    if not theirs.is_file() or theirs.parent.resolve() != theirs.parent:
        return False
    return os.access(mine, os.X_OK) == os.access(theirs, os.X_OK) and filecmp.cmp(mine, theirs, shallow=False)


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
        return replace(side, label=f"{side.label} (working tree)", checkout=Checkout(self.root, self.tracked))

    def _given(self, commit: str, place: Path) -> tuple[set[str], Changes]:
        """The commit's files, and what turns the working tree into them."""
        repository = Path(git(self.root, "rev-parse", "--absolute-git-dir"))
        common = self.root / git(self.root, "rev-parse", "--git-common-dir")
        tracked = _export(common, self.root, commit, tree := place / "tree", place / "index")
        folders = {parent for name in tracked for parent in Path(name).parents} | set(map(Path, tracked))
        gone = list(map(Path, sorted(self.tracked - tracked)))
        # An empty folder would still be imported, as a namespace package.
        emptied = filter(self._is_all_tracked, {parent for name in gone for parent in name.parents} - folders)
        kept = {*self.cwd.parents, self.cwd}
        given: Changes = {str(self.root / name): None for name in (*gone, *emptied) if self.root / name not in kept}
        for name in sorted(name for name in tracked if not _is_same(tree / name, self.root / name)):
            # Python's bytecode is trusted if its source has the same size and the same time, to the second.
            later = time.time() + 2
            os.utime(tree / name, (later, later), follow_symlinks=False)
            given[str(self.root / name)] = str(tree / name)
        (place / "HEAD").write_text(f"{commit}\n")  # For a script that asks git where it is.
        return tracked, given | {str(repository / name): str(place / name) for name in ("HEAD", "index")}

    def _is_all_tracked(self, folder: Path) -> bool:
        files = (path for path in (self.root / folder).rglob("*") if not path.is_dir() and path.suffix != ".pyc")
        return all(str(path.relative_to(self.root)) in self.tracked or path.name == ".git" for path in files)

    @contextmanager
    def at(self, commit: str, name: str, command: Command, out: Path) -> Iterator[Side]:
        place = out.resolve() / "checkouts" / commit[:12]
        try:
            tracked, given = self._given(commit, place)
            side, checkout = command_side(command), Checkout(self.root, self.tracked | tracked, commit, given)
            yield replace(side, label=f"{side.label} ({name})", checkout=checkout)
        finally:
            remove(place)
            with suppress(OSError):
                place.parent.rmdir()
