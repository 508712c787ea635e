"""A report as one page that needs no network."""

from __future__ import annotations

from jinja2 import Environment, PackageLoader, StrictUndefined

from gradleak.report import text
from gradleak.report.charts import charts
from gradleak.report.report import Report


def page(report: Report) -> str:
    environment = Environment(
        loader=PackageLoader("gradleak.report", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["printable"] = text.printable
    template = environment.get_template("report.html")
    return template.render(report=report, text=text, charts=list(charts(report)))
