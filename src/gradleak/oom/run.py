"""What an explanation is told about the run that failed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradleak.detect.trends import Trends
from gradleak.report.cause import Cause
from gradleak.report.finding import Finding


@dataclass(frozen=True)
class Run:
    steps: int
    """Batches finished."""
    phase: str
    """That of the failing batch, so "validation" inside a fit too."""
    device: str
    findings: Sequence[Finding]
    trends: Trends
    was_watched: bool = True
    """False if the monitor started only after the error, so that `steps` means nothing."""
    risks: Sequence[Cause] = ()
    """What was foreseen not to fit."""
