"""Tells the user: once for each finding's new state, in the log, on the charts and in `report.json`."""

from __future__ import annotations

import logging
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, runtime_checkable

from gradleak.errors import LeakWarning
from gradleak.faults import Faults
from gradleak.messages import say
from gradleak.report import text
from gradleak.report.finding import Finding, calls_for_action
from gradleak.report.memory import StepMemory
from gradleak.report.report import Report
from gradleak.report.store import Store

# A suspect that comes and goes is told of this often, and then only when it is confirmed.
_MOST_WITHDRAWALS = 3

Row = tuple[int, dict[str, float]]
"""A position on the charts' axis, and the figures by tag."""


class Charts(Protocol):
    def scalars(self, row: Mapping[str, float], step: int) -> None: ...

    def text(self, diagnosis: str, step: int) -> None: ...


@runtime_checkable
class Pictures(Protocol):
    """Charts that can also show where a step's memory goes."""

    def memory(self, memory: StepMemory, step: int) -> None: ...


class Publisher:
    def __init__(self, on_leak: str, store: Store | None, charts: Sequence[Charts], faults: Faults) -> None:
        self._on_leak = on_leak
        self._store = store
        self._charts = charts
        self._faults = faults
        self._states: dict[str, str] = {}
        """By culprit, what the user was last told."""
        self._withdrawals: Counter[str] = Counter()
        self._charted = ""
        self._drawn: StepMemory | None = None
        self._path: str | None = None

    def chart(self, rows: Iterable[Row]) -> None:
        for position, row in rows:
            for index, charts in enumerate(self._charts):
                self._faults.run(f"writing to logger {index + 1}", charts.scalars, row, position)

    def write(self, report: Report, rank: int) -> None:
        self._draw(report)
        stem = f"report-rank{rank}" if rank else "report"
        if self._store is not None:
            self._path = self._faults.attempt(f"writing {self._store.path(stem)}.json", self._store.write, report, stem)

    def save(self, report: Report, position: int, rank: int) -> None:
        """To the file, and as text to the charts."""
        self.write(report, rank)
        if (report.findings or report.released or report.out_of_memory or self._charted) and str(
            report
        ) != self._charted:
            self._charted = str(report)
            for index, charts in enumerate(self._charts):
                self._faults.run(f"writing to logger {index + 1}", charts.text, self._charted, position)

    def announce(self, report: Report) -> None:
        current = {one.culprit: one for one in (*report.released, *report.findings)}
        for culprit in [one for one, state in self._states.items() if one not in current and state == "suspected"]:
            self._withdraw(culprit, f"{culprit} has stopped growing.")
        for culprit, finding in current.items():
            told, state = self._states.get(culprit), text.state(finding)
            if told == state or (not finding.confirmed and self._withdrawals[culprit] >= _MOST_WITHDRAWALS):
                continue
            if finding.is_released:
                self._withdraw(culprit, text.release(finding))
            else:
                self._announce(finding, report)
            self._states[culprit] = state

    def _withdraw(self, culprit: str, why: str) -> None:
        withdrawn = " The warning is withdrawn." if self._states.pop(culprit, None) == "suspected" else ""
        self._withdrawals[culprit] += 1
        say(text.printable(f"gradleak: {why}{withdrawn}"), logging.WARNING)

    def conclude(self, report: Report) -> None:
        """The last word on a run: one line if it was healthy."""
        lines = text.outcome(report)
        notable = report.findings or report.released or report.out_of_memory
        if notable and self._path:
            lines.append(text.printable(f"Report: {self._path}"))
        say("\n".join(lines), logging.WARNING if notable else logging.INFO)

    def _draw(self, report: Report) -> None:
        if report.memory is not None and report.memory != self._drawn:
            self._drawn = report.memory
            for index, charts in enumerate(self._charts):
                if isinstance(charts, Pictures):
                    self._faults.run(f"writing to logger {index + 1}", charts.memory, report.memory, report.steps)

    def _announce(self, finding: Finding, report: Report) -> None:
        if not calls_for_action(finding) or report.out_of_memory:
            say(f"gradleak: {finding}\n", logging.WARNING)
        elif self._on_leak == "stop":
            say(f"gradleak: {finding}\n", logging.ERROR)
        elif self._on_leak == "warn":
            # With no file, Python prints no line of ours under the diagnosis.
            warnings.warn_explicit(f"{finding}\n", LeakWarning, "<gradleak>", 0, module=__name__)
