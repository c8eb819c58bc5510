"""What the verbs share: the options that name a target and say where results go, and the delivery of a result."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from parity.cli import Flat, OutputOptions, print_json, split_at_dashes
from parity.compare.sketches import Tolerance
from parity.errors import UsageError
from parity.launch.sides import split_command
from parity.report import terminal
from parity.report.files import write_reports
from parity.report.junit import write_junit
from parity.report.result import EXIT_STATUS, Result
from parity.report.words import headline
from parity.verify.rules import StartOptions
from parity.verify.targets import Target
from parity.workload_command import Named, RecipeOptions, parse_with_workload

_COLOURS = {"identical": 32, "close": 32, "equivalent": 32, "diverged": 31, "inconclusive": 33}


@dataclass(frozen=True)
class ReportOptions(OutputOptions):
    """Where results go."""

    junit: Path | None = None
    """Also write the result to this file as JUnit XML."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.junit and (self.junit.is_dir() or any(parent.is_file() for parent in self.junit.parents)):
            raise UsageError(f"--junit {self.junit} cannot be written as a file.")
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


def deliver(result: Result, out: Path | None, options: ReportOptions) -> int:
    """Write the reports into `out`, print the result, and return the exit status."""
    if out:
        write_reports(result, out)
    text = terminal.render(result)
    if options.junit:
        try:
            write_junit(options.junit, " against ".join(result.labels), result.verdict, headline(result), text)
        except OSError as error:
            raise UsageError(f"cannot write --junit {options.junit}: {error.strerror}. {headline(result)}") from None
    if options.json:
        print_json(result.to_json())
    else:
        first, newline, rest = text.partition("\n")
        coloured = sys.stdout.isatty() and "NO_COLOR" not in os.environ
        print(f"\n\x1b[1;{_COLOURS[result.verdict]}m{first}\x1b[0m{newline}{rest}" if coloured else f"\n{text}")
    return EXIT_STATUS[result.verdict]
