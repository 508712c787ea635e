"""The error and the warning that a confirmed leak gives."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradleak.report.report import Report


class LeakError(RuntimeError):
    """A leak was confirmed. Prints as the diagnosis, and `report` holds the findings."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


class LeakWarning(UserWarning):
    """A leak was confirmed, and the run goes on."""
