"""JSON and Arrow files to records, each with its place."""

import json
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from parity.errors import UsageError
from parity.workloads.files.text import check_size, split_lines

Records = Iterator[tuple[str, Any]]


class Classed(NamedTuple):
    """A cell of a `ClassLabel` column."""

    number: int
    names: list[str]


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


def json_records(path: Path, text: str, name_a_row: Callable[[list[str]], bool]) -> Records:
    lines = ((number, line) for number, line in enumerate(split_lines(text), 1) if line.strip())
    first = list(islice(lines, 2))
    if len(first) > 1 and _is_a_record(first[0][1]):
        return ((f"line {number}", parse_json(path, line.rstrip(), number)) for number, line in chain(first, lines))
    whole = parse_json(path, text)
    rows = whole if isinstance(whole, list) else [whole]
    if isinstance(whole, dict) and not name_a_row([key for key in whole if not isinstance(whole[key], list | dict)]):
        rows = _rows_within(path, whole)
    return (("line 1" if record is whole else f"row {number}", record) for number, record in enumerate(rows, 1))


def _class_names(schema: Any) -> dict[str, list[str]]:
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    classes = {name: each for name, each in features.items() if isinstance(each, dict)}
    return {name: each["names"] for name, each in classes.items() if each.get("_type") == "ClassLabel"}


def arrow_records(path: Path) -> Records:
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
                name: Classed(record[name], names)
                for name, names in classes.items()
                if record.get(name) in range(len(names))
            }
            yield f"row {number}", record | named
    except UsageError:
        raise
    except (OSError, ValueError, KeyError, IndexError, AttributeError, pyarrow.ArrowException) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
