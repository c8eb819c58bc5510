"""Any table format to rows of the wanted columns. Every row is either returned or refused, with its file and line."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, NamedTuple

from parity.errors import UsageError
from parity.workloads.files.delimited import split_line, split_rows
from parity.workloads.files.records import Classed, Records, arrow_records, json_records
from parity.workloads.files.text import Reading, split_lines, tidy

Columns = Mapping[str, Sequence[str]]
"""Each wanted column, with the other names that it goes by."""

_HEADER_LINES = 50
_SURROGATE = re.compile("[\ud800-\udfff]")
_DELIMITERS = "\t,;|"


def _meaning(word: str, names: Mapping[str, int]) -> int | None:
    if number := re.fullmatch(r"'?\+?0*([01])(?:[.,]0*)?(?:e[+-]?0+)?", word.lower()):
        return int(number[1])
    return {"true": 1, "false": 0, "yes": 1, "no": 0, **names}.get(re.sub("[ -]", "_", word.lower()))


class Row(NamedTuple):
    path: Path
    place: str
    cells: dict[str, Any]
    headless: bool = False

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self.path}, {self.place}: {problem}.")

    def text(self, column: str) -> str:
        value = self.cells[column]
        value = value.names[value.number] if isinstance(value, Classed) else value
        if isinstance(value, list | dict | bytes):
            raise self.error(f"{column} must be text")
        if value is None or value != value or not str(value).strip():
            raise self.error(f"{column} is empty")
        if _SURROGATE.search(str(value)):
            raise self.error(f"{column} holds half of a surrogate pair")
        return tidy(str(value))

    def label(self, names: Mapping[str, int], reading: Reading) -> int:
        word, cell = self.text("label"), self.cells["label"]
        if (meaning := _meaning(word, names)) is not None:
            return meaning
        if isinstance(cell, Classed) and len(cell.names) == 2:
            if (other := _meaning(cell.names[1 - cell.number], names)) is not None:
                return 1 - other
            reading.notice(f"{self.path.name}: {cell.names[0]!r} is taken for label 0, and {cell.names[1]!r} for 1.")
            return cell.number
        raise self.error(f"the label is {word[:40].lower()!r}, and must be 0 or 1")


def read_table(reading: Reading, path: Path, *layouts: Columns, headless: bool = False) -> Iterator[Row]:
    """The rows of a file or `save_to_disk` folder, in the first of `layouts` that its header fits.

    With `headless`, a tab-separated file may lack a header, and its width then picks the layout.
    """
    if path.is_dir() or path.suffix.lower() == ".parquet":
        rows = _from_records(path, arrow_records(path), layouts)
    else:
        text = reading.text(path)
        if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text):
            rows = _from_records(
                path, json_records(path, text, lambda names: share_of_names(names, *layouts) == 1), layouts
            )
        else:
            rows = _from_delimited(reading, path, text, layouts, headless)
    if (first := next(rows, None)) is None:
        raise UsageError(f"{path}, line 1: the file has no rows.")
    yield first
    yield from rows


def _key(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name).lower())


def _find(header: Sequence[str], columns: Columns) -> dict[str, list[int]]:
    """Where each wanted column stands in a header, under the first of its names that is there."""
    keys, found = [_key(name) for name in header], {}
    for column, aliases in columns.items():
        if name := next((name for name in map(_key, (column, *aliases)) if name in keys), None):
            found[column] = [index for index, key in enumerate(keys) if key == name]
    return found


def _positions(path: Path, place: str, header: Sequence[str], layouts: Sequence[Columns]) -> dict[str, int]:
    layout = min(layouts, key=lambda columns: len(columns) - len(_find(header, columns)))
    found = _find(header, layout)
    if missing := [column for column in layout if column not in found]:
        seen = ", ".join(repr(name[:30]) for name in header[:10])
        raise UsageError(f"{path}, {place}: no column named {' or '.join(missing)}. Found: {seen}.")
    if repeated := [column for column, places in found.items() if len(places) > 1]:
        raise UsageError(f"{path}, {place}: more than one column is named {repeated[0]}. Keep one.")
    return {column: places[0] for column, places in found.items()}


def share_of_names(cells: Sequence[str], *layouts: Columns) -> float:
    """How much of a layout these cells would name, were they a header."""
    return max(len(_find(cells, layout)) / len(layout) for layout in layouts)


def _split(reading: Reading, path: Path, text: str, start: int, mark: str) -> Iterator[tuple[int, list[str]]]:
    """A quote that is left open, and by chance closed further down, cannot be told from a cell of several lines."""
    told = False
    for number, cells in split_rows(text, start, mark):
        lines = list(filter(str.strip, mark.join(cells).split("\n")))
        if not told and len(lines) > 1 and all(line.count(mark) >= len(cells) - 1 for line in lines):
            reading.notice(f"{path.name}, line {number}: quotes join {len(lines)} lines that look like rows into one.")
            told = True
        yield number, cells


def _from_delimited(
    reading: Reading, path: Path, text: str, layouts: Sequence[Columns], headless: bool
) -> Iterator[Row]:
    top = list(islice(split_lines(text), _HEADER_LINES * 20))
    filled = [index for index, line in enumerate(top) if line.strip()][:_HEADER_LINES] or [0]
    candidates = [(index, mark, split_line(top[index], mark).cells) for index in filled for mark in _DELIMITERS]
    index, delimiter, header = max(candidates, key=lambda candidate: share_of_names(candidate[2], *layouts))
    if headless and share_of_names(header, *layouts) < 1:
        delimiter = next((mark for mark in "\t;," if any(mark in top[index] for index in filled)), "\t")
        yield from _from_headless(path, _split(reading, path, text, 0, delimiter), layouts)
        return
    positions = _positions(path, f"line {index + 1}", header, layouts)
    needed = max(positions.values()) + 1
    width = max(place for place, name in enumerate(header) if name.strip()) + 1
    for number, cells in _split(reading, path, text, list(accumulate(map(len, top)))[index], delimiter):
        # A delimiter inside a text pushes the cells along. If the last column may be empty, only their count shows it.
        if len(cells) < needed or any(cells[width:]) or (needed < width and len(cells) > len(header)):
            raise UsageError(
                f"{path}, line {number}: {len(cells)} cells, where the header on line {index + 1} has {width}. "
                f"Put quotes round a cell that holds {delimiter!r}."
            )
        yield Row(path, f"line {number}", {column: cells[place] for column, place in positions.items()})


def _from_headless(path: Path, rows: Iterator[tuple[int, list[str]]], layouts: Sequence[Columns]) -> Iterator[Row]:
    by_width = {len(layout): layout for layout in layouts}
    for number, cells in rows:
        while not cells[-1]:
            cells.pop()
        if len(cells) not in by_width:
            wanted = " or ".join("<TAB>".join(layout) for layout in by_width.values())
            raise UsageError(f"{path}, line {number}: {len(cells)} cells, where a line must be {wanted}.")
        by_width = {len(cells): by_width[len(cells)]}
        yield Row(path, f"line {number}", dict(zip(by_width[len(cells)], cells, strict=True)), headless=True)


def _from_records(path: Path, records: Records, layouts: Sequence[Columns]) -> Iterator[Row]:
    known: dict[tuple[str, ...], dict[str, int]] = {}
    for place, record in records:
        if not isinstance(record, dict):
            raise UsageError(f"{path}, {place}: a row must be an object with named fields.")
        if (header := tuple(record)) not in known:
            known[header] = _positions(path, place, header, layouts)
            layouts = [layout for layout in layouts if layout.keys() == known[header].keys()]
        yield Row(path, place, {column: record[header[index]] for column, index in known[header].items()})
