"""A benchmark as terminal text or HTML."""

from collections.abc import Callable
from typing import Any

from parity.console import plural, printable, short, table
from parity.report.html import render_page

Row = dict[str, Any]


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.{1 if seconds >= 0.01 else 2}f} ms"


def _interval(row: Row) -> str:
    found = row["step_to_bare"]
    return "1" if row["backend"] == "bare" else f"{found['ratio']:.2f} ({found['low']:.2f} to {found['high']:.2f})"


def _megabytes(peaks: list[int] | None) -> str:
    return ", ".join(f"{peak / 1e6:,.0f}" for peak in peaks) + " MB" if peaks else ""


_LINES: dict[str, Callable[[Row], str]] = {
    "start-up": lambda row: f"{row['startup_seconds']:.1f} s",
    "step, median": lambda row: _milliseconds(row["step_seconds_median"]),
    "step, 95th percentile": lambda row: _milliseconds(row["step_seconds_p95"]),
    "step to bare (95% interval)": _interval,
    "examples a second": lambda row: f"{row['examples_per_second']:,.0f}",
    "waiting for data, each step": lambda row: _milliseconds(row["data_wait_seconds"]),
    "evaluation": lambda row: f"{row['evaluation_seconds']:.2f} s",
    "peak memory, by rank": lambda row: _megabytes(row["peak_memory_bytes"]),
    "peak GPU memory, by rank": lambda row: _megabytes(row["peak_gpu_memory_bytes"]),
    "speed-up over fewest devices": lambda row: "" if row["speedup"] == 1 else f"{row['speedup']:.2f}",
}


def _tables(result: Row) -> list[list[list[str]]]:
    tables = []
    for devices in sorted({row["devices"] for row in result["results"]}):
        rows = [row for row in result["results"] if row["devices"] == devices]
        lines = [[name, *map(cell, rows)] for name, cell in _LINES.items() if any(map(cell, rows))]
        tables.append([[plural(devices, "device"), *(row["backend"] for row in rows)], *lines])
    return tables


def headline(result: Row) -> str:
    if result["verdict"] != "identical":
        return "DIVERGED: the backends do not end on the same weights"
    return f"Lightning, Accelerate and bare DDP end on the same weights. Times over {result['rounds']} rounds:"


def render_text(result: Row) -> str:
    blocks = ["\n".join(table(rows)) for rows in _tables(result)]
    closing = [f"  {result['recommendation']}", f"  report: {short(result['report'])}"]
    return printable("\n\n".join([headline(result), *blocks, *closing]))


def _bars(result: Row, value: Callable[[Row], float], text: Callable[[Row], str], whiskers: bool = False) -> list[Row]:
    rows = result["results"]
    top = max(row["step_to_bare"]["high"] if whiskers else value(row) for row in rows)
    top = min(top, 2 * max(map(value, rows)))
    return [
        {
            "label": f"{row['backend']}, {row['devices']}",
            "length": value(row) / top,
            "text": text(row),
            "whisker": [min(1, row["step_to_bare"][end] / top) for end in ("low", "high")] if whiskers else None,
        }
        for row in rows
    ]


def render_html(result: Row) -> str:
    charts = {}
    if result["results"]:
        charts = {
            "Step time, to bare DDP's": _bars(
                result, lambda row: row["step_to_bare"]["ratio"], _interval, whiskers=True
            ),
            "Examples a second": _bars(result, lambda row: row["examples_per_second"], _LINES["examples a second"]),
            "Start-up": _bars(result, lambda row: row["startup_seconds"], _LINES["start-up"]),
            "Peak memory of the largest rank": _bars(
                result,
                lambda row: max(row["peak_memory_bytes"]),
                lambda row: _megabytes([max(row["peak_memory_bytes"])]),
            ),
        }
    return render_page("bench.html", result=result, headline=headline(result), tables=_tables(result), charts=charts)
