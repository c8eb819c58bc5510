"""A result as one HTML file that needs no network and runs no script."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2

from parity.compare.curves import Figures, Point
from parity.compare.table import GRID
from parity.console import printable
from parity.report import charts, words
from parity.report.result import Result


def render_page(template: str, **values: Any) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent / "templates")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["shown"] = words.shown
    return printable(environment.get_template(template).render(**values))


def _first_divergence(result: Result) -> int | None:
    return min((finding.update for finding in result.findings), default=None)


def _scores(result: Result) -> tuple[charts.Chart, charts.Bars] | None:
    if not ((found := result.about.sharpness) and found.scores_by_update):
        return None
    chart = charts.score_chart(found.scores_by_update, found.score_limit, result.updates, _first_divergence(result))
    return chart, charts.score_bars(found.scores_by_layer, found.score_limit)


def _charts(result: Result) -> list[charts.Chart]:
    """None for --equivalent, where each rank's loss and gradient belong to another share of the batch."""
    points, mark = [] if result.about.sharpness or result.about.comparator else result.curves, _first_divergence(result)

    def both(figure: Callable[[Figures], float | None]) -> list[charts.Series]:
        mine = [(point.update, figure(point.a)) for point in points if point.a]
        return [mine, [(point.update, figure(point.b)) for point in points if point.b]]

    drawn = {
        "Loss": both(lambda figures: figures.loss),
        "Difference in loss": [[(point.update, point.gap) for point in points]],
        "Learning rate": both(lambda figures: figures.rate),
        "Gradient norm": both(lambda figures: figures.norm),
    }
    return [
        chart for title, series in drawn.items() if (chart := charts.line_chart(title, series, result.updates, mark))
    ]


def _stage_rows(result: Result) -> list[tuple[str, list[tuple[str, int, int]]]]:
    """For each stage, its runs of updates that agree, differ, or that only one side made."""
    evaluated = [finding.update for finding in result.findings if finding.cause == "evaluation"]

    def state(stage: str, point: Point) -> str:
        if not (point.a and point.b) or (point.unread and stage in ("gradients", "weights")):
            return "absent"
        if stage == "evaluation":
            return "differs" if any(point.update <= update <= point.until for update in evaluated) else "absent"
        return "differs" if stage in point.stages else "agrees"

    def spans(stage: str) -> list[tuple[str, int, int]]:
        groups = [(name, list(group)) for name, group in groupby(result.curves, partial(state, stage))]
        return [(name, group[0].update, group[-1].until) for name, group in groups]

    names = [*GRID, "evaluation"] if evaluated else GRID
    return [(stage, spans(stage)) for stage in names]


def render(result: Result) -> str:
    drawn = {"charts": _charts(result), "stages": _stage_rows(result), "scores": _scores(result)}
    by_operator = words.leading(result).about.gaps_by_operator
    gaps = by_operator and charts.gap_chart(by_operator)
    return render_page("result.html", result=result, words=words, box=charts, gaps=gaps, **drawn)
