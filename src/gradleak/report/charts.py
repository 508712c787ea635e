"""A report's history as SVG charts."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gradleak.report import tags
from gradleak.report.finding import Finding
from gradleak.report.report import Report
from gradleak.report.text import printable

_ALERT = "#c62828"
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def charts(report: Report) -> Iterator[tuple[str, str]]:
    """Each chart's title and its `<svg>` element."""
    names = [name for name, column in report.history.items() if any(value is not None for value in column)]
    groups = {
        ("GPU memory", "MiB"): [name for name in names if name.startswith("gpu_")],
        ("Host memory", "MiB"): [name for name in names if name.startswith("host_")],
        ("Graph", "nodes"): [name for name in names if name in tags.GRAPH],
        ("Live Functions", "instances"): [name for name in names if name.startswith(tags.FUNCTIONS)],
    }
    for (title, unit), members in groups.items():
        if members:
            with matplotlib.rc_context({**_STYLE, "svg.hashsalt": title}):
                yield title, _chart(report, title, unit, members)


def _chart(report: Report, title: str, unit: str, names: list[str]) -> str:
    figure = Figure(figsize=(5.6, 2.9), layout="constrained")
    axes = figure.subplots()
    series = {}
    for name in names:
        points = [point for point in zip(report.history["step"], report.history[name]) if point[1] is not None]
        series[name] = points
        label = printable(name.removeprefix(tags.FUNCTIONS))[:40]
        axes.plot(*zip(*points), label=f" {label}", linewidth=1.4, marker="." if len(points) < 30 else None)
    worst = report.findings[0] if report.findings else None
    if worst:
        state = "confirmed" if worst.confirmed else "suspected"
        axes.axvline(worst.step, color=_ALERT, linewidth=1, label=f"{state} at step {worst.step}")
        basis = ("host_heap_mib", "host_rss_mib") if worst.device == "cpu" else ("gpu_allocated_mib",)
        if (name := next((one for one in basis if one in series), "")) and worst.steps_to_oom is not None:
            _forecast(axes, worst, series[name])  # type: ignore[arg-type]
    axes.set(xlabel="batches finished", ylabel=unit)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_locator(MaxNLocator(integer=unit != "MiB"))
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper left", ncols=2, frameon=False, fontsize=8)
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = text.getvalue()
    return re.sub(r' xmlns(:\w+)?="[^"]*"', "", svg[svg.index("<svg") :])


def _forecast(axes: Axes, finding: Finding, points: list[tuple[float, float]]) -> None:
    step, level = min(points, key=lambda point: abs(point[0] - finding.step))
    end = finding.step + (finding.steps_to_oom or 0)
    # A far end would squeeze the history into a corner.
    shown = min(end, max(1.5 * points[-1][0], step + 5))
    height = level + (shown - step) * finding.bytes_per_step / 1024**2
    axes.plot([step, shown], [level, height], "--", color=_ALERT, label=f"forecast: out of memory at step {end:,}")
