"""Lays out the recorder so that any Python environment can load it, and nothing else of ours."""

import contextlib
import os
import sysconfig
from functools import cache
from pathlib import Path

import xxhash

from parity.errors import UsageError
from parity.storage import atomically, cache_folder, remove, text_digest

_PACKAGE = Path(__file__).parent.parent


def _lay_out(folder: Path, files: dict[str, bytes]) -> None:
    """One command at a time: a folder that another has just made or removed would look like damage."""
    from filelock import FileLock

    with FileLock(cache_folder("recorder").with_name("staging.lock")):
        _mend(folder, files)


def _mend(folder: Path, files: dict[str, bytes]) -> None:
    """File by file, so that a damaged copy is mended, and another run can be using the rest meanwhile."""
    for name, content in files.items():
        path = folder / name
        with contextlib.suppress(OSError):
            if path.read_bytes() == content:
                continue
        for obstacle in (*path.parents, path):
            if obstacle.is_relative_to(folder) and obstacle.is_dir() == (obstacle == path):
                remove(obstacle)
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomically(path) as scratch:
            scratch.write_bytes(content)
    for compiled in list(folder.glob("**/__pycache__")):  # Damage there would outlast sound sources.
        remove(compiled)


@cache
def stage_recorder() -> Path:
    """A folder for PYTHONPATH. Our own site-packages would shadow the versions under test."""
    sources = [
        *sorted(_PACKAGE.glob("record/**/*.py")),
        *(_PACKAGE / f"trace/{name}.py" for name in ("__init__", "format", "plan", "writer")),
    ]
    files = {f"_parity/{source.relative_to(_PACKAGE)}": source.read_bytes() for source in sources}
    files["_parity/__init__.py"] = b""
    files["sitecustomize.py"] = files.pop("_parity/record/boot.py")
    folder = cache_folder("recorder") / text_digest(files)[:16]
    _lay_out(folder, files)
    return folder


@cache
def stage_libraries() -> Path:
    """Builds of xxhash by interpreter, starting with ours. The recorder adds others as it meets them."""
    root, sources = cache_folder("libraries"), filter(Path.is_file, Path(xxhash.__file__).parent.iterdir())
    files = {f"xxhash/{source.name}": source.read_bytes() for source in sources}
    _lay_out(root / sysconfig.get_config_var("EXT_SUFFIX").strip("."), files)
    return root


def search_path(*folders: object, then: str | None) -> str:
    for folder in map(str, folders):
        if os.pathsep in folder:
            raise UsageError(
                f"PYTHONPATH cannot hold {folder}, which has a '{os.pathsep}'. Set PARITY_CACHE to another folder."
            )
    return os.pathsep.join([*map(str, folders), *([then] if then else [])])
