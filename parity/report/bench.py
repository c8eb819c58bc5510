"""A benchmark as terminal text or HTML."""

from collections.abc import Callable, Sequence
from typing import Any

from parity.console import plural, printable, short, table
from parity.report import terminal
from parity.report.html import render_page
from parity.report.result import Result

Row = dict[str, Any]


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.{1 if seconds >= 0.01 else 2}f} ms"


def _name(row: Row) -> str:
    return str(row.get("backend") or row["label"])


def _ratio(row: Row) -> dict[str, float]:
    return dict(row.get("step_to_bare") or row["step_to_first"])


def _interval(row: Row) -> str:
    found = _ratio(row)
    return (
        "1"
        if found["low"] == found["high"] == 1
        else f"{found['ratio']:.2f} ({found['low']:.2f} to {found['high']:.2f})"
    )


def _waiting(row: Row) -> str:
    if row["data_wait_seconds"] is None:
        return "no DataLoader"
    return f"{_milliseconds(row['data_wait_seconds'])} ({row['data_wait_share']:.0%})"


def _megabytes(peaks: list[int] | None) -> str:
    return ", ".join(f"{peak / 1e6:,.0f}" for peak in peaks) + " MB" if peaks else ""


_LINES: dict[str, Callable[[Row], str]] = {
    "start-up": lambda row: f"{row['startup_seconds']:.1f} s",
    "step, median": lambda row: _milliseconds(row["step_seconds_median"]),
    "step, mean": lambda row: _milliseconds(row["step_seconds_mean"]) if "step_to_first" in row else "",
    "step, 95th percentile": lambda row: _milliseconds(row["step_seconds_p95"]),
    "step to bare (95% interval)": lambda row: _interval(row) if "step_to_bare" in row else "",
    "mean to the first (95% interval)": lambda row: _interval(row) if "step_to_first" in row else "",
    "examples a second": lambda row: f"{row['examples_per_second']:,.0f}" if row["examples_per_second"] else "",
    "waiting for data, each step": _waiting,
    "evaluation": lambda row: f"{row['evaluation_seconds']:.2f} s" if row["evaluation_seconds"] else "",
    "peak memory, by rank": lambda row: _megabytes(row["peak_memory_bytes"]),
    "peak GPU memory, by rank": lambda row: _megabytes(row["peak_gpu_memory_bytes"]),
    "speed-up over fewest devices": lambda row: "" if row.get("speedup", 1) == 1 else f"{row['speedup']:.2f}",
}


def _table(title: str, rows: list[Row]) -> list[list[str]]:
    lines = [[name, *map(cell, rows)] for name, cell in _LINES.items() if any(map(cell, rows))]
    return [[title, *map(_name, rows)], *lines]


def _tables(result: Row) -> list[list[list[str]]]:
    rows = result["results"]
    if "comparisons" in result:
        return [_table("", rows)]
    counts = sorted({row["devices"] for row in rows})
    return [_table(plural(count, "device"), [row for row in rows if row["devices"] == count]) for count in counts]


def headline(result: Row) -> str:
    times, verdict = f"Times over {result['rounds']} rounds:", result["verdict"]
    if "comparisons" in result:
        work = {"diverged": "do not do the same work", "inconclusive": "may or may not do the same work"}
        return f"{verdict.upper()}: the commands {work.get(verdict, 'do the same work')}. {times}" if verdict else times
    if verdict != "identical":
        return "DIVERGED: the backends do not end on the same weights"
    return f"Lightning, Accelerate and bare DDP end on the same weights. {times}"


def _comparisons(comparisons: Sequence[Result]) -> list[str]:
    return [f"{each.labels[1]} against {each.labels[0]}: {terminal.render(each)}" for each in comparisons]


def render_text(result: Row, comparisons: Sequence[Result] = ()) -> str:
    blocks = ["\n".join(table(rows)) for rows in _tables(result)]
    closing = [f"  {result['recommendation']}", f"  report: {short(result['report'])}"]
    return printable("\n\n".join([headline(result), *blocks, *closing, *_comparisons(comparisons)]))


def _bars(result: Row, value: Callable[[Row], float], text: Callable[[Row], str], whiskers: bool = False) -> list[Row]:
    rows = result["results"]
    top = max(_ratio(row)["high"] if whiskers else value(row) for row in rows)
    top = min(top, 2 * max(map(value, rows))) or 1
    return [
        {
            "label": f"{row['backend']}, {row['devices']}" if "backend" in row else f"command {number}",
            "length": value(row) / top,
            "text": text(row),
            "whisker": [min(1, _ratio(row)[end] / top) for end in ("low", "high")] if whiskers else None,
        }
        for number, row in enumerate(rows, 1)
    ]


def _largest(row: Row) -> int:
    return int(max(row["peak_memory_bytes"]))


def render_html(result: Row, comparisons: Sequence[Result] = ()) -> str:
    charts, base = {}, "the first command's" if "comparisons" in result else "bare DDP's"
    if result["results"]:
        charts = {
            f"Step time, to {base}": _bars(result, lambda row: _ratio(row)["ratio"], _interval, whiskers=True),
            "Examples a second": _bars(
                result, lambda row: row["examples_per_second"] or 0, _LINES["examples a second"]
            ),
            "Start-up": _bars(result, lambda row: row["startup_seconds"], _LINES["start-up"]),
            "Peak memory of the largest rank": _bars(result, _largest, lambda row: _megabytes([_largest(row)])),
        }
    parts = {"tables": _tables(result), "charts": charts, "comparisons": _comparisons(comparisons)}
    return render_page("bench.html", result=result, headline=headline(result), **parts)
