"""The findings of one process as they stand."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Callable

from gradleak.report.finding import Finding, worst_first

_MOST_FINDINGS = 20


class Findings:
    """A confirmed finding stays. A suspected one stays only while reviews go on suspecting it.

    Args:
        forecast: Brings a finding's figures up to the present step.
    """

    def __init__(self, forecast: Callable[[Finding], Finding]) -> None:
        self.has_news = False
        self._forecast = forecast
        self._by_source: dict[str, dict[str, Finding]] = {}
        self._released: dict[str, Finding] = {}

    def __bool__(self) -> bool:
        return any(self._by_source.values())

    def findings(self) -> list[Finding]:
        return _one_for_each_cause([self._forecast(one) for some in self._by_source.values() for one in some.values()])

    def released(self) -> list[Finding]:
        growing = {one.culprit for some in self._by_source.values() for one in some.values()}
        return _one_for_each_cause([one for one in self._released.values() if one.culprit not in growing])

    def has_suspects(self) -> bool:
        return any(not one.confirmed for findings in self._by_source.values() for one in findings.values())

    def update(self, source: str, current: Mapping[str, Finding], step: int) -> None:
        before = self._by_source.get(source, {})
        after = {key: _ended(one) for key, one in before.items() if one.confirmed}
        for key, finding in current.items():
            earlier = before.get(key)
            if earlier is None and len(after) >= _MOST_FINDINGS:
                continue
            if earlier is not None and earlier.confirmed and not finding.confirmed:
                after[key] = earlier
                continue
            is_same = earlier is not None and _state(earlier) == _state(finding)
            after[key] = replace(
                finding,
                step=earlier.step if earlier and is_same else step,
                suspected_at=earlier.suspected_at if earlier else None if finding.confirmed else step,
                measured_at=step,
            )
        states = [{key: (_state(one), one.location) for key, one in some.items()} for some in (before, after)]
        self.has_news |= states[0] != states[1]
        self._by_source[source] = after

    def release(self, finding: Finding) -> None:
        """Of a sawtooth's teeth, the highest is kept."""
        earlier = self._released.get(finding.culprit)
        if earlier is None and len(self._released) < _MOST_FINDINGS:
            self._released[finding.culprit], self.has_news = finding, True
        elif earlier is not None and finding.bytes_so_far >= earlier.bytes_so_far:
            self._released[finding.culprit] = finding


def _ended(finding: Finding) -> Finding:
    """A confirmed finding that reviews no longer see growing."""
    if finding._rates == {}:
        return finding
    return replace(finding, notes=(*finding.notes, f"It has not grown since step {finding.measured_at}."), _rates={})


def _state(finding: Finding) -> tuple[str, bool, bool]:
    return finding.culprit, finding.confirmed, finding.repaired


def _one_for_each_cause(findings: list[Finding]) -> list[Finding]:
    """Holders that one line fills, for one caller, are one cause."""
    causes: dict[object, list[Finding]] = {}
    for finding in worst_first(findings):
        causes.setdefault((finding.kind, finding.location or finding.culprit, finding.callers), []).append(finding)
    return [_with_others(first, others) for first, *others in causes.values()]


def _with_others(finding: Finding, others: list[Finding]) -> Finding:
    names = list(dict.fromkeys(one.culprit for one in others if one.culprit != finding.culprit))
    if not names:
        return finding
    more = f" and {len(names) - 2} more" if len(names) > 2 else ""
    note = f"The same line also fills {', '.join(names[:2])}{more}."
    return replace(finding, notes=(*finding.notes[:1], note, *finding.notes[1:]))
