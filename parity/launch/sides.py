"""One side of a comparison: a command, with what reports call it."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from parity.console import clipped
from parity.errors import UsageError
from parity.launch.checkout import Checkout
from parity.launch.process import Command
from parity.trace.secrets import redacted

CommandLine = str | Sequence[str | os.PathLike[str]]
OUT = "{out}"
_SECONDS_TO_SAVE, _LABEL = 30, 60
_SHELL_OPERATORS = {"&&", "||", "|", ";", ">", ">>", "<", "2>", "2>&1", "&"}


@dataclass(frozen=True)
class Side:
    label: str
    words: list[str]
    """As shown in reports."""
    command: Callable[[Path], Command]
    """What to run, given a folder for its own output."""
    expects: dict[str, str] = field(default_factory=dict)
    """Package versions that its ranks must be using, if they import them."""
    must_import: bool = False
    """Whether importing none of those makes the run meaningless."""
    users: bool = False
    """Whether it is the user's own command, which may write anywhere."""
    checkout: Checkout | None = None


def split_words(command: CommandLine) -> list[str]:
    try:
        return shlex.split(command) if isinstance(command, str) else [os.fspath(word) for word in command]
    except ValueError as error:
        shown = " ".join(redacted(str(command).split()))
        raise UsageError(f"cannot split the command {shown!r}: {str(error).lower()}.") from None


def is_program(word: str, cwd: Path | None = None) -> bool:
    """Whether it is a script that runs by itself, as ./train.py may."""
    found = shutil.which(os.path.join(cwd or "", word) if os.sep in word else word)
    if found is None:
        return False
    with open(found, "rb") as file:
        return file.read(2) == b"#!"


def split_command(command: CommandLine, cwd: Path | None = None) -> Command:
    """Split as a shell splits words. Leading NAME=value words set the environment; nothing else of a shell applies."""
    if cwd and not cwd.is_dir():
        raise UsageError(f"cannot run in {cwd}: there is no such folder.")
    words = split_words(command)
    env = {}
    while words and (setting := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", words[0], re.S)):
        env[setting[1]] = setting[2]
        del words[0]
    if not words:
        raise UsageError("the command is empty.")
    if isinstance(command, str) and (operators := _SHELL_OPERATORS.intersection(command.split(), words)):
        raise UsageError(f"commands are not given to a shell, so {min(operators)} has no meaning. Put it in a script.")
    # Last on the path, so that torchrun is found even when our environment has not been activated.
    path = os.pathsep.join([env.get("PATH") or os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    program = os.path.expanduser(words[0])
    found = shutil.which(os.path.join(cwd or "", program) if os.sep in program else program, path=path)
    if found is None:
        hint = f" Did you mean: python {shlex.join(redacted(words))}" if program.endswith(".py") else ""
        raise UsageError(f"cannot run {words[0]}: there is no such program, or it is not executable.{hint}")
    script = words[1] if len(words) > 1 and Path(found).name.startswith("python") else ""
    if script.endswith(".py") and not Path(cwd or "", script).exists():
        raise UsageError(f"cannot run {script}: there is no such file.")
    return Command([os.path.abspath(found), *words[1:]], env, cwd)


def _from_the_script(words: list[str]) -> list[str]:
    """The script's name, which is how its author thinks of it, and its arguments."""
    place = next((n for n, word in enumerate(words) if word.endswith((".py", ".sh", ".ipynb"))), None)
    if place is None:
        place = min(len(words) - 1, max(n for n, word in enumerate(["-m", *words]) if word == "-m"))
    return [Path(words[place]).name, *words[place + 1 :]]


def command_side(command: Command) -> Side:
    words = redacted([*(f"{name.upper()}=" for name in command.env), Path(command.words[0]).name, *command.words[1:]])

    def in_folder(work: Path) -> Command:
        env = {name: value.replace(OUT, str(work)) for name, value in command.env.items()}
        return replace(
            command, words=[word.replace(OUT, str(work)) for word in command.words], env=env, grace=_SECONDS_TO_SAVE
        )

    return Side(clipped(_from_the_script(words[len(command.env) :])[0], _LABEL), words, in_folder, users=True)


def _labels(lines: list[list[str]]) -> list[str]:
    labels = list(map(shlex.join, lines))
    if max(map(len, labels)) <= _LABEL:
        return labels
    common = set(lines[0]).intersection(*lines)  # Only the words that tell them apart.
    own = (shlex.join(word for word in line[1:] if word not in common) for line in lines)
    return [clipped(f"{line[0]} … {words}".strip(), _LABEL) for line, words in zip(lines, own, strict=True)]


def told_apart(*sides: Side) -> list[Side]:
    """Scripts of one name are labelled by their arguments too, or else by their folders and launchers."""
    lines = [_from_the_script(side.words) for side in sides]
    paths = [side.words[-len(line) :] for side, line in zip(sides, lines, strict=True)]
    in_folders = [["/".join(Path(words[0]).parts[-2:]), *words[1:]] for words in paths]
    for labels in map(_labels, (lines, in_folders, [side.words for side in sides])):
        if len(set(labels)) > len({side.label for side in sides}):
            return [replace(side, label=label) for side, label in zip(sides, labels, strict=True)]
    return list(sides)
