"""Which files in a folder hold which split."""

import re
from pathlib import Path

from parity.errors import UsageError

_SPLITS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test"}
_SUFFIXES = (".tsv", ".csv", ".jsonl", ".ndjson", ".json", ".parquet", ".txt")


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
