"""The reports that go into a run folder."""

from pathlib import Path

from parity.as_json import to_json
from parity.report import html
from parity.report.result import Result


def write_reports(result: Result, out: Path) -> None:
    result.about.out = str(out)
    try:
        (out / "report.html").write_text(html.render(result), encoding="utf-8")
        result.about.report = str(out / "report.html")
        (out / "result.json").write_text(to_json(result.to_json()))
    except Exception as error:  # A broken report must never hide the verdict.
        result.notes.append(f"The report could not be written: {error!r}")
