"""Where a run stands, as far as the checks on growth need to know."""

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
    has_backward: bool | None = True
    """Whether the loop runs a backward. None if only watching it can tell."""
    is_beside_training: bool = False
    """Whether it is an evaluation in a script whose training is watched too."""
    models_in_use: frozenset[int] = frozenset()
    """The identities of the models that were called of late, where the loop can tell."""
    batch_variable: str | None = None
    """In a plain training loop, the variable that has the model's input."""
    validations: int = 0
    last_epoch_end: int = -1
    """The step of the last epoch's end that every hook which might clear a holder has seen."""
    reaction_steps: int = 0
    """How long a halt takes to reach every rank."""
    ended: bool = False
