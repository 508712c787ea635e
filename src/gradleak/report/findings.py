"""The findings of one process as they stand."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Callable

from gradleak.report.finding import Finding, worst_first

_MOST_FINDINGS = 20


class Findings:
    """A confirmed finding stays. A suspected one stays only while reviews go on suspecting it."""

    def __init__(self, complete: Callable[[Finding], Finding]) -> None:
        self.has_news = False
        self._complete = complete
        self._by_source: dict[str, dict[str, Finding]] = {}

    def findings(self) -> list[Finding]:
        found = worst_first(one for findings in self._by_source.values() for one in findings.values())
        # Two holders that one line fills are one cause.
        causes: dict[object, Finding] = {}
        for finding in found:
            causes.setdefault((finding.kind, finding.location or finding.culprit), finding)
        return list(causes.values())

    def has_suspects(self) -> bool:
        return any(not one.confirmed for findings in self._by_source.values() for one in findings.values())

    def update(self, source: str, current: Mapping[str, Finding], step: int) -> None:
        before = self._by_source.get(source, {})
        after = {key: finding for key, finding in before.items() if finding.confirmed}
        for key, finding in current.items():
            earlier = before.get(key)
            if earlier and _state(earlier) == _state(finding):
                after[key] = earlier if earlier.confirmed else self._complete(replace(finding, step=earlier.step))
            elif (finding.confirmed or key not in after) and (earlier or len(after) < _MOST_FINDINGS):
                after[key] = self._complete(replace(finding, step=step))
        self.has_news |= {key: _state(one) for key, one in before.items()} != {
            key: _state(one) for key, one in after.items()
        }
        self._by_source[source] = after


def _state(finding: Finding) -> tuple[str, bool, bool]:
    return finding.culprit, finding.confirmed, finding.repaired
