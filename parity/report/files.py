"""The reports that go into a run folder."""

from pathlib import Path

from parity.compare.result import Result
from parity.report import html
from parity.report.as_json import to_json


def write_reports(result: Result, out: Path) -> None:
    result.extra["out"] = str(out)
    try:
        (out / "report.html").write_text(html.render(result), encoding="utf-8")
        result.extra["report"] = str(out / "report.html")
        (out / "result.json").write_text(to_json(result.to_json()))
    except Exception as error:  # A broken report must never hide the verdict.
        result.notes.append(f"The report could not be written: {error!r}")
