"""Where the memory of a step's peak goes."""

from __future__ import annotations

from dataclasses import dataclass, field

PARTS = {
    "parameters": "parameters",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "activations": "activations",
    "other_tensors": "other tensors",
    "cached": "cached by torch",
    "outside_torch": "outside torch",
}
"""Each part's title, in the order in which they are shown."""


@dataclass(frozen=True)
class StepMemory:
    device: str
    parts: dict[str, int] = field(default_factory=dict)
    """Bytes for `parameters`, `gradients`, `optimizer`, `activations` and `other_tensors`, and on an accelerator for
    `cached` and `outside_torch`. Each storage counts once. What cannot be measured is left out."""
    by_module: dict[str, int] = field(default_factory=dict)
    """Bytes of activations for each module path, largest first. A parent does not repeat its children."""
