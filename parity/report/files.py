"""The reports that go into a run folder."""

from collections.abc import Callable
from pathlib import Path

from parity.report import html
from parity.report.result import Result
from parity.storage import atomically, to_json


def _written(path: Path, render: Callable[[], str], result: Result) -> bool:
    try:
        with atomically(path) as scratch:
            scratch.write_text(render(), encoding="utf-8")
    except Exception as error:  # A broken report must never hide the verdict.
        result.notes.append(f"{path.name} could not be written: {getattr(error, 'strerror', None) or repr(error)}.")
        return False
    return True


def write_reports(result: Result, out: Path) -> None:
    result.about.out = str(out)
    if _written(out / "report.html", lambda: html.render(result), result):
        result.about.report = str(out / "report.html")
    _written(out / "result.json", lambda: to_json(result.to_json()), result)
