"""Delimited text to rows of cells.

Left to itself, `csv` lets one stray quote swallow the rows after it. So its reading of a row is taken only where a CSV
writer could have written that row, and any other quote is part of the text.
"""

import csv
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from parity.workloads.files.text import MAX_FILE_BYTES, split_lines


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
    """The rows from character `start` on that are not blank, each with its line number."""
    csv.field_size_limit(MAX_FILE_BYTES - 1)
    number, rows = text.count("\n", 0, start) + 1, _rows(text, start, delimiter)
    if delimiter == "\t" and _uses_no_quoting(text, start):
        rows = (_unquoted(line, delimiter) for line in split_lines(text, start))
    for row in rows:
        if any(cells := [cell.strip() for cell in row.cells]):
            yield number, cells
        number += row.source.count("\n")
