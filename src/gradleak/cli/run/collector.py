"""Merges the reports of the target's sessions into one, keeps its file current, and tells the user."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gradleak.faults import Faults
from gradleak.integrations.launcher.parts import SUFFIX, Part
from gradleak.integrations.launcher.settings import SHOWN, Settings
from gradleak.messages import say
from gradleak.report import text
from gradleak.report.merge import merged_findings, merged_reports
from gradleak.report.publisher import Publisher
from gradleak.report.report import Report
from gradleak.report.store import Store

_SECONDS_PER_SAVE = 3.0
_SECONDS_TO_JOIN_A_HALT = 10.0
_NO_STEP = (
    "A step is a Trainer's batch, a backward, or a module call that repeats. "
    "Python must see PYTHONPATH, which -I and -E hide, and have gradleak installed."
)


class Collector:
    def __init__(self, settings: Settings) -> None:
        self._scratch, self._store = settings.scratch, Store(settings.folder)
        self._parts: dict[str, Part] = {}
        self._versions: dict[str, tuple[int, int]] = {}
        # In this mode it prints each finding, and gives no Python warning.
        self._publisher = Publisher("stop", None, (), Faults())
        self._halted_at: dict[str, float] = {}
        self._has_news, self._saved_at = False, 0.0

    def begin(self) -> None:
        """An earlier run's files must not pass for this one's."""
        self._store.write(Report(finished=False))
        Path(self._store.path("report.html")).unlink(missing_ok=True)

    def read(self) -> None:
        for entry in os.scandir(self._scratch):
            if entry.name.endswith(SUFFIX):
                version = entry.stat().st_mtime_ns, entry.stat().st_size
                if self._versions.get(entry.name) != version:
                    self._parts[entry.name], self._versions[entry.name] = Part.load(entry.path), version
                    self._has_news = True

    def update(self) -> None:
        self.read()
        if not self._has_news or time.monotonic() < self._saved_at + _SECONDS_PER_SAVE:
            return
        self._has_news, self._saved_at = False, time.monotonic()
        report = replace(self.report(), finished=False)
        self._store.write(report)
        # A halt's diagnosis comes last, below the tracebacks.
        if not report.halted:
            self._publisher.announce(self._untold(is_last=False))

    def report(self) -> Report:
        parts = [self._parts[name] for name in sorted(self._parts)]
        if not parts:
            return Report()
        main = [part for part in parts if part.origin.is_training] or parts
        steps: Counter[int] = Counter()
        for part in main:
            steps[part.origin.pid] += part.report.steps
        # The runs of one process cannot share an axis, so the page shows its last with a finding, or else its last.
        charted = [part for part in parts if part.report.findings] or main
        latest = {part.origin.pid: part.report for part in (*main, *charted)}
        merged = merged_reports([replace(part.report, history={}) for part in parts])
        return replace(merged, steps=max(steps.values()), history=merged_reports(list(latest.values())).history)

    def ranks_left_waiting(self) -> set[int]:
        """The processes that have not joined their group's halt, and so wait in a collective that will never end."""
        now, waiting = time.monotonic(), set()
        for name, halted in self._parts.items():
            group = halted.origin.group if halted.report.halted else None
            if group is not None and now - self._halted_at.setdefault(name, now) >= _SECONDS_TO_JOIN_A_HALT:
                # A sweep may since have started another group of the same name.
                halt_time, _ = self._versions[name]
                unfinished = [part.origin for part in self._parts.values() if not part.report.finished]
                waiting |= {one.pid for one in unfinished if one.group == group and one.process_started < halt_time}
        return waiting

    def end(self, report: Report, about_the_end: Sequence[str]) -> None:
        try:
            self._store.write(report)
        finally:
            self._conclude(report, about_the_end)
        with contextlib.suppress(KeyboardInterrupt):
            # Matplotlib takes a second to import, so the verdict does not wait for it.
            from gradleak.report.html import page

            Path(self._store.path("report.html")).write_text(page(report), encoding="utf-8")

    def _conclude(self, report: Report, about_the_end: Sequence[str]) -> None:
        if about_the_end:
            say("\n".join(about_the_end), logging.WARNING)
        if not (about_the_end or report.out_of_memory or report.halted):
            self._publisher.announce(self._untold(is_last=True))
        elif not (report.halted and os.path.exists(os.path.join(self._scratch, SHOWN))):
            # The last word on a run that ended badly has every diagnosis, however long ago it was first printed.
            for finding in report.findings:
                say(f"gradleak: {finding}\n", logging.WARNING)
        lines = text.outcome(report)
        if report.finished and not report.steps and not report.out_of_memory:
            lines.append(_NO_STEP)
        if report.findings or report.released or report.out_of_memory or not report.finished:
            lines.append(text.printable(f"Report: {self._store.path('report.json')}"))
        say("\n".join(lines), logging.WARNING)

    def _untold(self, is_last: bool) -> Report:
        """What no session prints for itself. An evaluation's suspects wait, as its end may withdraw them."""
        quiet = [part for part in self._parts.values() if part.origin.is_quiet]
        findings = (
            finding
            for part in quiet
            for finding in part.report.findings
            if is_last or finding.confirmed or part.origin.is_training
        )
        released = (finding for part in quiet for finding in part.report.released if part.origin.is_training)
        return Report(merged_findings(findings), released=merged_findings(released))
