"""The error and the warning that a confirmed leak gives."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradleak.report.report import Report


class LeakError(RuntimeError):
    """A leak was confirmed. Prints as the diagnosis, and `report` holds the findings."""

    def __init__(self, report: Report) -> None:
        # Accelerate searches the first argument of every RuntimeError for words, so that must be text.
        super().__init__(str(report))
        self.report = report

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.report,), vars(self)


class LeakWarning(UserWarning):
    """A leak was confirmed, and the run goes on."""
