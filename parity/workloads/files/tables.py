"""Any table format to rows of the wanted columns. Every row is either returned or refused, with its file and line."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from parity.errors import UsageError
from parity.workloads.files.delimited import split_line, split_rows
from parity.workloads.files.text import check_size, read_text, tidy

Columns = Mapping[str, Sequence[str]]
"""Each wanted column, with the other names that it goes by."""

_HEADER_LINES = 50
_SURROGATE = re.compile("[\ud800-\udfff]")
_DELIMITERS = "\t,;|"


class Row(NamedTuple):
    path: Path
    place: str
    cells: dict[str, Any]

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self.path}, {self.place}: {problem}.")

    def text(self, column: str) -> str:
        value = self.cells[column]
        if isinstance(value, list | dict | bytes):
            raise self.error(f"{column} must be text")
        if value is None or value != value or not str(value).strip():
            raise self.error(f"{column} is empty")
        if _SURROGATE.search(str(value)):
            raise self.error(f"{column} holds half of a surrogate pair")
        return tidy(str(value))

    def label(self, names: Mapping[str, int]) -> int:
        word = self.text("label").lower()
        known = {"true": 1, "false": 0, "yes": 1, "no": 0, **names}
        if (number := re.fullmatch(r"'?\+?0*([01])(?:[.,]0*)?(?:e[+-]?0+)?", word)) is not None:
            return int(number[1])
        if (name := re.sub("[ -]", "_", word)) in known:
            return known[name]
        raise self.error(f"the label is {word[:40]!r}, and must be 0 or 1")


def read_table(path: Path, *layouts: Columns, headless: bool = False) -> list[Row]:
    """The rows of a file or `save_to_disk` folder, in the first of `layouts` that its header fits.

    With `headless`, a tab-separated file may lack a header, and its width then picks the layout.
    """
    if path.is_dir() or path.suffix.lower() == ".parquet":
        rows = _from_records(path, _arrow_records(path), layouts)
    else:
        text = read_text(path)
        if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text):
            rows = _from_records(path, _json_records(path, text), layouts)
        else:
            rows = _from_delimited(path, text.split("\n"), layouts, headless)
    if not rows:
        raise UsageError(f"{path}, line 1: the file has no rows.")
    return rows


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


def _from_delimited(path: Path, lines: list[str], layouts: Sequence[Columns], headless: bool) -> list[Row]:
    filled = [index for index, line in enumerate(lines[: _HEADER_LINES * 20]) if line.strip()][:_HEADER_LINES] or [0]
    candidates = [(index, mark, split_line(lines[index], mark)[0]) for index in filled for mark in _DELIMITERS]

    def fit(candidate: tuple[int, str, list[str]]) -> float:
        return max(len(_find(candidate[2], layout)) / len(layout) for layout in layouts)

    index, delimiter, header = best = max(candidates, key=fit)
    if headless and fit(best) < 1:
        return _from_headless(path, lines, layouts)
    positions = _positions(path, f"line {index + 1}", header, layouts)
    needed = max(positions.values()) + 1
    width = max(place for place, name in enumerate(header) if name.strip()) + 1
    # Only empty cells may follow the last named column: anything else is text that a delimiter has split.
    rows = []
    for number, cells in split_rows(lines, index + 1, delimiter, width):
        if len(cells) < needed or any(cells[width:]):
            raise UsageError(
                f"{path}, line {number}: {len(cells)} cells, where the header on line {index + 1} has {width}. "
                f"Put quotes round a cell that holds {delimiter!r}."
            )
        rows.append(Row(path, f"line {number}", {column: cells[place] for column, place in positions.items()}))
    return rows


def _from_headless(path: Path, lines: list[str], layouts: Sequence[Columns]) -> list[Row]:
    by_width = {len(layout): layout for layout in layouts}
    delimiter = next((mark for mark in "\t;," if any(mark in line for line in lines[:_HEADER_LINES])), "\t")
    rows: list[Row] = []
    for number, cells in split_rows(lines, 0, delimiter, min(by_width)):
        while not cells[-1]:
            cells.pop()
        if len(cells) not in by_width:
            wanted = " or ".join("<TAB>".join(layout) for layout in by_width.values())
            raise UsageError(f"{path}, line {number}: {len(cells)} cells, where a line must be {wanted}.")
        by_width = {len(cells): by_width[len(cells)]}
        rows.append(Row(path, f"line {number}", dict(zip(by_width[len(cells)], cells, strict=True))))
    return rows


def _from_records(path: Path, records: Iterator[tuple[str, Any]], layouts: Sequence[Columns]) -> list[Row]:
    rows: list[Row] = []
    known: dict[tuple[str, ...], dict[str, int]] = {}
    for place, record in records:
        if not isinstance(record, dict):
            raise UsageError(f"{path}, {place}: a row must be an object with named fields.")
        if (header := tuple(record)) not in known:
            known[header] = _positions(path, place, header, layouts)
            layouts = [layout for layout in layouts if layout.keys() == known[header].keys()]
        rows.append(Row(path, place, {column: record[header[index]] for column, index in known[header].items()}))
    return rows


def parse_json(path: Path, text: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}).") from None
    except (RecursionError, ValueError):
        raise UsageError(
            f"{path}, line {first_line}: the JSON is nested too deeply, or a number is too long."
        ) from None


def _json_records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    if text.lstrip().startswith("["):
        yield from ((f"row {number}", record) for number, record in enumerate(parse_json(path, text), 1))
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield f"line {number}", parse_json(path, line, number)


def _arrow_records(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        if path.is_dir():
            from datasets import load_from_disk

            table = load_from_disk(str(path)).with_format("arrow")[:]
        else:
            check_size(path)
            table = pyarrow.parquet.ParquetFile(path).read()
    except UsageError:
        raise
    except (OSError, ValueError, KeyError, IndexError, pyarrow.ArrowException) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    records = (record for batch in table.to_batches(10_000) for record in batch.to_pylist())
    yield from ((f"row {number}", record) for number, record in enumerate(records, 1))
