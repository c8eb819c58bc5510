"""A result as Markdown, for a pull request or a job's summary.

All that may quote a user is set as code. Backslashes would not do: GitHub finds mentions, issues and emoji after them.
"""

import re
import textwrap
from pathlib import Path

from parity.console import printable
from parity.report import terminal, words
from parity.report.result import Result

# With the command and the heading, these keep one result under the 65,536 characters that GitHub takes in a comment.
_SHOWN, _FOLDED, _HEADING = 4_000, 12_000, 300


def _fence(text: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])


def _block(text: str, limit: int, language: str = "text") -> str:
    text = printable(text).strip("\n")
    text = text if len(text) <= limit else f"{text[:limit]}\n… and {len(text) - limit:,} more characters"
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"


def page(headline: str, shown: str, command: str, whole: str = "") -> str:
    title = " ".join(printable(headline).split())[:_HEADING]
    parts = [f"### Parity: {_fence(title, 1)} {title} {_fence(title, 1)}"]
    parts += [_block(shown, _SHOWN)] if shown.strip() else []
    parts += [f"To repeat it{', with the hidden values put back' if '***' in command else ''}:"]
    parts += [_block(command, _SHOWN, "sh")]
    if whole:
        parts += ["<details><summary>The whole result</summary>", _block(whole, _FOLDED), "</details>"]
    return "\n\n".join(parts)


def _wrapped(texts: list[str]) -> list[str]:
    """Narrower than the terminal's, as a comment is."""
    lines = (line for text in texts for line in text.splitlines())
    wrapper = textwrap.TextWrapper(100, "  ", "  ", break_long_words=False, break_on_hyphens=False)
    return [wrapped for line in lines for wrapped in wrapper.wrap(line)]


def _essentials(result: Result) -> list[list[str]]:
    shown = words.leading(result)
    first = terminal.finding_lines(shown.findings[0], shown.labels) if shown.findings else []
    said = [*words.bisection(shown), shown.reason or ""]
    covered = words.first_difference(result) + words.coverage_lines(shown) + words.replay_lines(shown)
    warned = [f"Warning ({each.cause}) for {each.side}." for each in result.warnings]
    return [_wrapped(said), first, _wrapped(covered), _wrapped(warned)]


def render(result: Result, command: str) -> str:
    shown = "\n\n".join("\n".join(block).strip("\n") for block in _essentials(result) if block)
    return page(words.headline(result), shown, command, terminal.render(result))


def append(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(f"\n\n{text}\n")  # The blank line ends whatever the file ended with.
