"""One run by itself, as an HTML page."""

from itertools import islice
from pathlib import Path

from parity.compare.health import Inspection
from parity.console import say
from parity.report import charts
from parity.report.conclusion import describe, warning
from parity.report.html import render_page
from parity.storage import atomically

_MAX_POINTS = 400


def _charts(seen: Inspection) -> list[charts.Chart]:
    run = seen.run
    curves: dict[str, charts.Series] = {"Loss": [], "Learning rate": [], "Gradient norm": []}
    for update in islice(run.updates_of(run.first.number if run.first else 0), 0, None, 1 + run.updates // _MAX_POINTS):
        rate = next((each for each in update.optimizer.lr if isinstance(each, int | float)), None)
        figures = (
            sum(micro.loss.value for micro in update.micro),
            rate,
            None if update.unread else update.gradients.sketch[0],
        )
        for series, figure in zip(curves.values(), figures, strict=True):
            series.append((update.update, figure))
    return [
        chart for title, series in curves.items() if (chart := charts.line_chart(title, [series], run.updates, None))
    ]


def write_run_report(seen: Inspection, headline: str, out: Path) -> Path | None:
    # The page travels with the trace, and a failure may quote the log, which can hold anything.
    problem = "The run failed. Its log says why." if seen.run.trace.manifest.failure else seen.problem
    values = {"run": describe(seen.run), "problem": problem, "warnings": list(map(warning, seen.warnings))}
    page = render_page("run.html", headline=headline, charts=_charts(seen), box=charts, **values)
    try:
        with atomically(out / "report.html") as scratch:
            scratch.write_text(page, encoding="utf-8")
    except OSError as error:
        say(f"report.html could not be written: {error.strerror}.")
        return None
    return out / "report.html"
