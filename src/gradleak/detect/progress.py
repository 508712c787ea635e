"""Where a run stands, as far as judging growth needs to know."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass
class Progress:
    phase: str = "training"
    step: int = 0
    """Batches finished. Validation inside `fit` is not counted."""
    step_seconds: float = 0.0
    steps_left: float = math.inf
    epoch_steps_left: float = math.inf
    """Infinite where epochs have no known length."""
    updates: int = 0
    """Optimizer steps so far."""
    validations: int = 0
    last_epoch_end: int = -1
    """The step of the last epoch's end that every hook which might clear a holder has seen."""
    reaction_steps: int = 0
    """How long a halt takes to reach every rank."""
    ended: bool = False
