"""What the verbs share: the options that name a target and say where results go, and the delivery of a result."""

import os
import re
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

from parity.cli import Flat, OutputOptions, print_json, split_at_dashes
from parity.compare.sketches import Tolerance
from parity.errors import UsageError
from parity.launch.checkout import git
from parity.launch.sides import split_command
from parity.report import markdown, terminal
from parity.report.files import write_reports
from parity.report.junit import write_junit
from parity.report.result import EXIT_STATUS, Result
from parity.report.words import headline
from parity.trace.secrets import redacted
from parity.verify.rules import StartOptions
from parity.verify.targets import Target
from parity.workload_command import Named, RecipeOptions, parse_with_workload

_COLOURS = {"identical": 32, "close": 32, "equivalent": 32, "diverged": 31, "inconclusive": 33}


@dataclass(frozen=True)
class ReportOptions(OutputOptions):
    """Where results go."""

    junit: Path | None = None
    """Also write the result to this file as JUnit XML."""
    markdown: Path | None = None
    """Also append the result to this file as Markdown, for a pull request or $GITHUB_STEP_SUMMARY."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for flag, path in (("--junit", self.junit), ("--markdown", self.markdown)):
            if path and (path.is_dir() or any(parent.is_file() for parent in path.parents)):
                raise UsageError(f"{flag} {path} cannot be written as a file.")
        if self.markdown and self.markdown.suffix.lower() not in ("", ".md", ".markdown", ".txt"):
            raise UsageError(f"--markdown appends, so it takes a .md or .txt file, and not {self.markdown}.")
        if self.junit and self.junit.is_file() and self.junit.stat().st_size:
            with self.junit.open("rb") as file:
                if b"<testsuite" not in file.read(4096):
                    raise UsageError(
                        f"--junit {self.junit} exists and is not a JUnit report, so it will not be replaced."
                    )


@dataclass(frozen=True, kw_only=True)
class TargetOptions:
    """A workload runs on both backends. Or leave it out, and put your own command after --."""

    workload: Named[str | None] = None
    recipe: Flat[RecipeOptions]
    starts: Flat[StartOptions]
    tolerance: Flat[Tolerance]
    output: Flat[ReportOptions]


T = TypeVar("T", bound=TargetOptions)


def parse_target(kind: type[T], words: list[str], program: str) -> tuple[T, Target]:
    words, command = split_at_dashes(words)
    args = parse_with_workload(kind, words, program)
    if args.workload and (args.starts.finish or args.starts.inference):
        raise UsageError("--finish and --inference are for your own command. A workload evaluates after --max-steps.")
    return args, Target(args.workload, args.recipe, None if command is None else split_command(command))


def _publishable(word: str) -> str:
    """A command in quotes is masked word by word, so that what follows a secret is kept."""
    try:
        inner = shlex.split(word)
    except ValueError:
        inner = []
    if len(inner) < 2:
        return redacted([word], keep_numbers=True)[0]
    # No shell sees these words, so only spaces, quotes and what looks like its operators need quoting.
    parts = redacted(inner, keep_numbers=True)
    return " ".join(part if re.fullmatch(r"[^\s'\"\\|&;<>]+", part) else shlex.quote(part) for part in parts)


def repeating(words: list[str], commits: dict[str, str] | None = None) -> str:
    """The command line without its secrets, and without the places for results: a run folder serves only once.

    It is for the root of another checkout, where a name such as HEAD~2 is none of these `commits`.
    """
    own, command = split_at_dashes(words)
    own = [part for word in own for part in (word.split("=", 1) if word.startswith("--") else [word])]
    shown = ["parity"]
    for previous, word in pairwise(["", *own]):
        if word == "--json" or {previous, word} & {"--out", "--junit", "--markdown"}:
            continue
        if previous in ("--rev", "--good", "--bad", "--allow"):  # A commit looks like a key, and A:B like a password.
            shown.append((commits or {}).get(word, word))
        else:
            shown.append("***" if redacted([previous, ""])[1] else _publishable(word))
    line = shlex.join(shown if command is None else [*shown, "--", *redacted(command, keep_numbers=True)])
    with suppress(UsageError):
        if folder := git(Path.cwd(), "rev-parse", "--show-prefix"):
            return f"cd {shlex.quote(f'./{folder}')} && {line}"
    return line


def publish(options: ReportOptions, name: str, verdict: str, title: str, text: str, page: Callable[[], str]) -> None:
    """Write the files that the options ask for."""
    try:
        if options.junit:
            write_junit(options.junit, name, verdict, title, text)
        if options.markdown:
            markdown.append(options.markdown, page())
    except OSError as error:
        raise UsageError(f"cannot write the --junit or --markdown file: {error}. {title}") from None


def deliver(
    result: Result, out: Path | None, options: ReportOptions, words: list[str], commits: dict[str, str] | None = None
) -> int:
    """Write the reports into `out`, print the result, and return the exit status. `words` begin with the verb."""
    if out:
        write_reports(result, out)
    text, name = terminal.render(result), " against ".join(result.labels)
    title = headline(result)
    publish(options, name, result.verdict, title, text, lambda: markdown.render(result, repeating(words, commits)))
    if options.json:
        print_json(result.to_json())
    else:
        first, newline, rest = text.partition("\n")
        coloured = sys.stdout.isatty() and "NO_COLOR" not in os.environ
        print(f"\n\x1b[1;{_COLOURS[result.verdict]}m{first}\x1b[0m{newline}{rest}" if coloured else f"\n{text}")
    return EXIT_STATUS[result.verdict]
