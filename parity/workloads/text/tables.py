"""Finds a data set's tables, and reads any format as rows of the wanted columns.

Every row is either returned or refused, with its file and line.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from parity.errors import UsageError
from parity.workloads.text.files import Reading, check_size, split_line, split_lines, split_rows, tidy

_SPLITS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test"}
_SUFFIXES = (".tsv", ".csv", ".jsonl", ".ndjson", ".json", ".parquet", ".txt")
Columns = Mapping[str, Sequence[str]]
"""Each wanted column, with the other names that it goes by."""
_HEADER_LINES = 50
_SURROGATE = re.compile("[\ud800-\udfff]")
_DELIMITERS = "\t,;|"
Records = Iterator[tuple[str, Any]]


def is_saved_dataset(path: Path) -> bool:
    return (path / "state.json").is_file()


def find_file(folder: Path, *names: str) -> Path | None:
    """The first of `names` that is in `folder`, in any case."""
    present = {path.name.lower(): path for path in folder.iterdir() if path.is_file()} if folder.is_dir() else {}
    return next((present[name] for name in names if name in present), None)


def find_splits(folder: Path) -> dict[str, list[Path]]:
    """Files such as `train.tsv` or the Hub's `train-00000-of-00001.parquet`, and `save_to_disk` folders."""
    splits = {}
    for split, names in _SPLITS.items():
        pattern = re.compile(rf"(?:{names})(-\d+-of-(\d+)(?:-\w+)?)?")
        matches = {
            path: match
            for path in sorted(folder.iterdir())
            if (is_saved_dataset(path) if path.is_dir() else path.suffix.lower() in _SUFFIXES)
            and (match := pattern.fullmatch(path.stem.lower()))
        }
        if not matches:
            continue
        listed = ", ".join(path.name for path in matches)
        shards = {int(match[2] or 1) for match in matches.values()}
        if len(shards) > 1 or len(matches) > max(shards):
            raise UsageError(f"{folder} has more than one {split} file: {listed}. Keep one there.")
        if len(matches) < max(shards):
            raise UsageError(f"{folder} has only {len(matches)} of {max(shards)} {split} shards: {listed}.")
        splits[split] = list(matches)
    return splits


def nearby(folder: Path, *names: str) -> list[Path]:
    """`folder`, then those of its subfolders with one of `names`, in any case."""
    below = {path.name.lower(): path for path in folder.iterdir() if path.is_dir()}
    return [folder, *(below[name] for name in names if name in below)]


class ClassLabelCell(NamedTuple):
    """A cell of a `ClassLabel` column."""

    number: int
    names: list[str]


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
        value = value.names[value.number] if isinstance(value, ClassLabelCell) else value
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
        if isinstance(cell, ClassLabelCell) and len(cell.names) == 2:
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
        rows = _from_records(path, _arrow_records(path), layouts)
    else:
        text = reading.text(path)
        if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text):
            rows = _from_records(path, _json_records(path, text, layouts), layouts)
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


def parse_json(path: Path, text: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}).") from None
    except (RecursionError, ValueError):
        raise UsageError(
            f"{path}, line {first_line}: the JSON is nested too deeply, or a number is too long."
        ) from None


def _is_a_record(line: str) -> bool:
    return line.lstrip().startswith("{") and line.rstrip().endswith("}")


def _rows_within(path: Path, whole: dict[str, Any]) -> list[Any]:
    """Those of an object such as {"data": [...]}."""
    lists = [value for value in whole.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(lists) == 1:
        return lists[0]
    if lists or sum(isinstance(value, list | dict) for value in whole.values()) > len(whole) / 2:
        raise UsageError(
            f"{path}, line 1: this JSON object has no one list of rows. Save a list of objects, or one on each line "
            '(in pandas, orient="records").'
        )
    return [whole]


def _json_records(path: Path, text: str, layouts: Sequence[Columns]) -> Records:
    lines = ((number, line) for number, line in enumerate(split_lines(text), 1) if line.strip())
    first = list(islice(lines, 2))
    if len(first) > 1 and _is_a_record(first[0][1]):
        return ((f"line {number}", parse_json(path, line.rstrip(), number)) for number, line in chain(first, lines))
    whole = parse_json(path, text)
    rows = whole if isinstance(whole, list) else [whole]
    if isinstance(whole, dict):
        plain = [key for key, value in whole.items() if not isinstance(value, list | dict)]
        rows = [whole] if share_of_names(plain, *layouts) == 1 else _rows_within(path, whole)
    return (("line 1" if record is whole else f"row {number}", record) for number, record in enumerate(rows, 1))


def _class_names(schema: Any) -> dict[str, list[str]]:
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    classes = {name: each for name, each in features.items() if isinstance(each, dict)}
    return {name: each["names"] for name, each in classes.items() if each.get("_type") == "ClassLabel"}


def _arrow_records(path: Path) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        if path.is_dir():
            from datasets import load_from_disk

            saved = load_from_disk(str(path))
            schema, parts = saved.features.arrow_schema, saved.with_format("arrow").iter(10_000)
        else:
            check_size(path)
            file = pyarrow.parquet.ParquetFile(path)
            schema, parts = file.schema_arrow, file.iter_batches(10_000)
        classes = _class_names(schema)
        for number, record in enumerate((record for part in parts for record in part.to_pylist()), 1):
            named = {
                name: ClassLabelCell(record[name], names)
                for name, names in classes.items()
                if record.get(name) in range(len(names))
            }
            yield f"row {number}", record | named
    except UsageError:
        raise
    except (OSError, ValueError, KeyError, IndexError, AttributeError, pyarrow.ArrowException) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
