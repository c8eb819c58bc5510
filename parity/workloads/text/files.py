"""Users' text files, as people really save them: bytes to numbered lines, and delimited lines to cells."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from parity.errors import UsageError

MAX_FILE_BYTES = 2 << 30

_PACKED = {b"PK\x03\x04": "a zip archive or an Excel workbook", b"\x1f\x8b": "compressed with gzip"}
_FAILED_DOWNLOADS = {
    r"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
    r"/annex/objects/|(\.\./)*\.git/annex/": "a git-annex pointer. Run `git annex get`",
    r"(<!--.*?-->\s*)*<(!doctype|html|head|\?xml)\b": "a web page. Download the file itself",
    r'([45]\d\d\b[\w :.-]*|(entry )?not found\.?|\{\s*"(error|message|detail)"\s*:[^\n]*\})\s*\Z': (
        "a server's error message. Download it again"
    ),
}


def check_size(path: Path) -> None:
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is {size / 2**30:.1f} GiB. A data file may be up to {MAX_FILE_BYTES >> 30} GiB.")


def tidy(text: str) -> str:
    """Text without the differences that nobody can see: outer spaces, no-break spaces and decomposed accents."""
    return text.strip() if text.isascii() else unicodedata.normalize("NFC", text.replace("\xa0", " ")).strip()


@dataclass
class Reading:
    """One reading of a user's files, with what it has had to assume."""

    encoding: str | None = None
    notices: list[str] = field(default_factory=list)

    def notice(self, text: str) -> None:
        self.notices += [] if text in self.notices else [text]

    def _decoded(self, path: Path) -> str:
        from bs4 import UnicodeDammit

        try:
            check_size(path)
            raw = path.read_bytes()
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}.") from None
        for start, kind in _PACKED.items():
            if raw.startswith(start):
                raise UsageError(f"{path} is {kind}. Unpack it, or save it as CSV.")
        try:
            if self.encoding:
                return raw.decode(self.encoding)
        except (LookupError, UnicodeError) as error:
            raise UsageError(f"cannot read {path} with --encoding {self.encoding}: {error}.") from None
        found = UnicodeDammit(raw, user_encodings=["utf-8", "cp1252"])
        if found.markup and found.contains_replacement_characters:
            raise UsageError(f"{path} is neither Unicode nor cp1252. Name its encoding with --encoding.")
        if found.markup and found.original_encoding and not found.original_encoding.startswith("utf"):
            self.notice(f"{path.name} is not UTF-8, and {found.original_encoding} was assumed. See --encoding.")
        return found.unicode_markup or ""

    def text(self, path: Path) -> str:
        """With every line ending as a line feed."""
        text = self._decoded(path)
        if "\x00" in text:
            line = text.count("\n", 0, text.index("\x00")) + 1
            raise UsageError(
                f"{path}, line {line}: this is damaged, or not text. "
                "If it is UTF-16 with no byte-order mark, give --encoding utf-16-le or utf-16-be."
            )
        for old in ("\r\r\n", "\r\n", "\r", "\n\ufeff"):
            text = text.replace(old, "\n")
        text = text.strip("\ufeff\x1a")
        if not text or text.isspace():
            raise UsageError(f"{path}, line 1: the file is empty.")
        for pattern, kind in _FAILED_DOWNLOADS.items():
            if re.match(pattern, text[:2000].lstrip(), re.I | re.S):
                raise UsageError(f"{path} holds no data: it is {kind}.")
        return text

    def lines(self, path: Path) -> Iterator[tuple[int, str]]:
        """Those that are not blank, with their numbers."""
        return ((number, tidy(line)) for number, line in enumerate(split_lines(self.text(path)), 1) if line.strip())


def split_lines(text: str, start: int = 0) -> Iterator[str]:
    """Each with its line feed, which alone ends a line, unlike in `str.splitlines`."""
    return (match[0] for match in re.compile(".*\n|.+").finditer(text, start))


class Cells(NamedTuple):
    cells: list[str]
    source: str
    """The line or lines that they came from."""
    stray: bool = False


def _parsed(lines: Iterable[str], delimiter: str) -> Cells | None:
    taken: list[str] = []

    def take() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    try:
        cells = next(csv.reader(take(), delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return None
    source = "".join(taken)
    quoted = ('"' + cell.replace('"', '""') + '"' for cell in cells if '"' in cell)
    return Cells(cells, source, not all(cell in source for cell in quoted))


def _unquoted(line: str, delimiter: str) -> Cells:
    return Cells(next(csv.reader([line], delimiter=delimiter, quoting=csv.QUOTE_NONE)), line, '"' in line)


def split_line(line: str, delimiter: str) -> Cells:
    """Cell by cell, so that one stray quote leaves the other cells as they are."""
    csv.field_size_limit(MAX_FILE_BYTES - 1)
    pieces, cells, stray, start = _unquoted(line, delimiter).cells, [], False, 0
    while start < len(pieces):
        ends = range(start, len(pieces)) if pieces[start].lstrip().startswith('"') else ()
        tries = ((end, delimiter.join(pieces[start : end + 1]).strip()) for end in ends if '"' in pieces[end])
        closed = next(((end, text) for end, text in tries if not text.count('"') % 2), None)
        if closed and (found := _parsed([closed[1]], delimiter)) and len(found.cells) == 1:
            cells.append(found.cells[0])
            start = closed[0]
        else:
            cells.append(pieces[start])
            stray = stray or '"' in pieces[start]
        start += 1
    return Cells(cells, line, stray)


def _rows(text: str, start: int, delimiter: str) -> Iterator[Cells]:
    while line := next(split_lines(text, start), ""):
        row = _parsed(split_lines(text, start), delimiter) if '"' in line else _unquoted(line, delimiter)
        row = row if row and not row.stray else split_line(line, delimiter)
        start += len(row.source)
        yield row


def _uses_no_quoting(text: str, start: int) -> bool:
    """Tab-separated files such as GLUE's are written so, and there even "a whole cell" keeps its quotes."""
    strays = needed = 0
    for row in _rows(text, start, "\t") if '"' in text else ():
        strays += row.stray
        numbers = (f'"{cell}"' in row.source for cell in row.cells if cell.isdigit())
        needed += not row.stray and ('"' in "".join(row.cells) or any(numbers))
    return strays >= max(1, needed)


def split_rows(text: str, start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows from character `start` on that are not blank, each with its line number.

    Left to itself, `csv` lets one stray quote swallow the rows after it. So its reading of a row is taken only where a
    CSV writer could have written that row, and any other quote is part of the text.
    """
    csv.field_size_limit(MAX_FILE_BYTES - 1)
    number, rows = text.count("\n", 0, start) + 1, _rows(text, start, delimiter)
    if delimiter == "\t" and _uses_no_quoting(text, start):
        rows = (_unquoted(line, delimiter) for line in split_lines(text, start))
    for row in rows:
        if any(cells := [cell.strip() for cell in row.cells]):
            yield number, cells
        number += row.source.count("\n")
