"""Messages to the terminal. Users' text is shown as text: no markup is read, and control codes are made visible."""

import re
import sys
from pathlib import Path

_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: object) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def say(text: object) -> None:
    """Progress and notices go to standard error, which leaves standard output to the result."""
    print(printable(text), file=sys.stderr, flush=True)


def short(path: Path | str) -> str:
    """A path as the user would type it from here."""
    path = Path(path)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def clipped(text: str, width: int) -> str:
    """Cut between words, unless the first is too long by itself."""
    return text if len(text) <= width else f"{text[:width].rpartition(' ')[0] or text[: width - 1]} …"


def plural(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}es" if noun.endswith(("ch", "ss")) else f"{count:,} {noun}s"


def table(rows: list[list[str]], indent: str = "  ") -> list[str]:
    rows = [[printable(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [(indent + "   ".join(map(str.ljust, row, widths))).rstrip() for row in rows]


def some(names: list[str], more: int = 0) -> str:
    """The first few, and how many others there are."""
    more += max(0, len(names) - 3)
    shown = [*names[:3], f"{more:,} more"] if more else names
    return f"{', '.join(shown[:-1])} and {shown[-1]}" if len(shown) > 1 else shown[0]
