"""What goes into a review, and what comes out."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from gradleak.detect.budget import Pressure
from gradleak.detect.progress import Progress
from gradleak.detect.trend import Growth
from gradleak.report.finding import Finding


@dataclass
class Review:
    progress: Progress
    rising: Mapping[str, Growth]
    functions_seen: frozenset[str] = frozenset()
    has_cycles: bool = False
    pressure: Pressure | None = None
    """Set when the budget is spent, and the last review was held after the growth began."""
    validation_batches: int = 0
    """Set for a review in the middle of a validation run: its batches since the last review."""
    batches_left: float = math.inf
    """For the growth under `pressure`: of the run, or of that validation run."""
    is_before_validation: bool = False
    garbage: Finding | None = None
    """A reference cycle that is known to pin tensors."""
    is_urgent: bool = False
    is_post_mortem: bool = False
    is_exhaustive: bool = False
    """Search for orphans even if no measure rises, and report those that pile up for no known reason."""


@dataclass
class Verdict:
    findings: dict[str, Finding] = field(default_factory=dict)
    released: list[Finding] = field(default_factory=list)
    has_suspects: bool = False
    is_put_off: bool = False
    """The budget is spent, but the holder may be released in time."""
    wants_attention: bool = False
    watches_validation: bool = False
    awaits_epoch_end: bool = False
    next_look: float = math.inf
    longest_pause: int = 0
    """How long a suspect must rest to be withdrawn."""

    @property
    def is_empty(self) -> bool:
        return self == _EMPTY

    def look_at(self, step: float) -> None:
        self.next_look = min(self.next_look, step)


_EMPTY = Verdict()
