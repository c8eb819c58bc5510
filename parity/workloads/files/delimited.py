"""Delimited text to rows of cells.

The `csv` module lets one stray quote swallow the rows after it, in silence. Here a cell counts as quoted only if it is
quoted properly, and any other quote is part of the text.
"""

import re
from collections.abc import Iterator
from functools import cache

_MAX_CELL_LINES = 1000


@cache
def _quoted_cell(delimiter: str) -> re.Pattern[str]:
    return re.compile(f' *"((?:[^"]++|"")*+)" *(?={re.escape(delimiter)}|\\Z)')


def split_line(line: str, delimiter: str) -> tuple[list[str], bool]:
    """The cells of one row, and whether it has a stray quote."""
    if '"' not in line:
        return line.split(delimiter), False
    cells, stray, start = [], False, 0
    while start <= len(line):
        if quoted := _quoted_cell(delimiter).match(line, start):
            cells.append(quoted[1].replace('""', '"'))
            end = quoted.end()
        else:
            end = line.find(delimiter, start)
            end = len(line) if end < 0 else end
            cells.append(line[start:end])
            stray = stray or '"' in cells[-1]
        start = end + 1
    return cells, stray


def _rows(lines: list[str], first: int, delimiter: str, width: int) -> Iterator[tuple[int, list[str], bool]]:
    index = first
    while index < len(lines):
        cells, stray = split_line(lines[index], delimiter)
        end = index + 1
        if stray and lines[index].count('"') % 2:
            # A quoted cell may hold line breaks. It runs to the line that closes the quote.
            following = range(end, min(len(lines), index + _MAX_CELL_LINES))
            if (last := next((i for i in following if lines[i].count('"') % 2), None)) is not None:
                span = lines[index : last + 1]
                joined, still_stray = split_line("\n".join(span), delimiter)
                separate_rows = all(len(split_line(line, delimiter)[0]) >= width for line in span if line.strip())
                if not still_stray and not separate_rows:
                    cells, stray, end = joined, False, last + 1
        yield index + 1, cells, stray
        index = end


def split_rows(lines: list[str], first: int, delimiter: str, width: int) -> list[tuple[int, list[str]]]:
    """The rows from line index `first` on that are not blank, each with its line number."""
    rows = list(_rows(lines, first, delimiter, width))
    plain = [line.split(delimiter) for line in lines[first:]] if delimiter == "\t" else []
    strays = sum(stray for _, _, stray in rows)
    if plain and strays and strays >= sum(any(_needed_quotes(cell) for cell in cells) for cells in plain):
        # Tab-separated files such as GLUE's are written with no quoting, so there even "a whole cell" keeps its quotes.
        rows = [(number, cells, False) for number, cells in enumerate(plain, first + 1)]
    return [(number, [cell.strip() for cell in cells]) for number, cells, _ in rows if "".join(cells).strip()]


def _needed_quotes(cell: str) -> bool:
    """Whether a cell was clearly quoted by a spreadsheet: it doubles a quote, or wraps a bare number."""
    quoted = _quoted_cell("\t").fullmatch(cell)
    return bool(quoted and ('""' in quoted[1] or quoted[1].isdigit()))
