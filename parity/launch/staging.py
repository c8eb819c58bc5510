"""Lays out the recorder so that any Python environment can load it, and nothing else of ours."""

import os
import shutil
import sysconfig
from functools import cache
from pathlib import Path

import xxhash

from parity.storage import cache_folder, cached, text_digest

_PACKAGE = Path(__file__).parent.parent


@cache
def stage_recorder() -> Path:
    """A folder for PYTHONPATH. Our own site-packages would shadow the versions under test."""
    sources = [
        *sorted(_PACKAGE.glob("record/**/*.py")),
        *(_PACKAGE / f"trace/{n}.py" for n in ("__init__", "format", "writer")),
    ]
    folder = cache_folder("recorder") / text_digest([source.read_bytes() for source in sources])[:16]
    with cached(folder) as scratch:
        if scratch:
            for source in sources:
                target = scratch / "_parity" / source.relative_to(_PACKAGE)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, target)
            (scratch / "_parity/__init__.py").touch()
            (scratch / "_parity/record/boot.py").rename(scratch / "sitecustomize.py")
    return folder


@cache
def stage_libraries() -> Path:
    """Builds of xxhash by interpreter, starting with ours. The recorder adds others as it meets them."""
    root = cache_folder("libraries")
    with cached(root / sysconfig.get_config_var("EXT_SUFFIX").strip(".")) as scratch:
        if scratch:
            shutil.copytree(Path(xxhash.__file__).parent, scratch / "xxhash")
    return root


def search_path(*folders: object, then: str | None) -> str:
    return os.pathsep.join([*map(str, folders), *([then] if then else [])])
