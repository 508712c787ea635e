"""Follows the count of tensors, and looks for unreachable cycles while it rises."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Callable

from torch import Tensor

from gradleak import torch_private
from gradleak.diagnose.garbage.finding import garbage_finding
from gradleak.heap.garbage import young_garbage
from gradleak.heap.sizes import storages_of
from gradleak.report import units
from gradleak.report.finding import Finding

_RISES = 3
# Libraries leave small cycles behind all the time.
_LEAST_BYTES = 1024**2
_HIGHER = 1.25
_MOST_LOOKS_AT_PEAKS = 12


class GarbageWatch:
    def __init__(self, headroom: Callable[[bool], float | None]) -> None:
        self.finding: Finding | None = None
        self._headroom = headroom
        self._count = self._gained = self._rises = self._began = self._due = self._looks_at_peaks = 0
        self._higher_peak = float("inf")
        self._is_told = False
        self._count_without_garbage: int | None = None
        """Logging lifts the count to the same figure again and again, and one look at that is enough."""

    def see(self, step: int, count: int) -> bool:
        """In constant time. Returns whether to call `attend`."""
        gain, self._count = count - self._count if self._count else 0, count
        if gain < 0:
            return self.finding is not None and not self._is_told
        if gain:
            self._began = self._began or step
            self._gained, self._rises = self._gained + gain, self._rises + 1
        is_peak = count >= self._higher_peak and self._looks_at_peaks < _MOST_LOOKS_AT_PEAKS
        is_due = self._rises >= _RISES and step >= self._due and count != self._count_without_garbage
        return gain > 0 and (is_peak or is_due)

    def attend(self, step: int) -> Finding | None:
        """Returns the finding when the collector has just freed a new highest peak of it."""
        garbage, tensors = young_garbage()
        device, size = _pinned(tensors)
        self._count_without_garbage = None if size else self._count
        height = self.finding.bytes_so_far if self.finding else 0
        if self.finding is not None and not self._is_told and size < height:
            self._is_told = True
            return self._released(self.finding, step)
        self._looks_at_peaks += step < self._due
        self._rises, self._due = 0, max(self._due, 2 * step)
        if size >= max(_LEAST_BYTES, height) and (finding := self.finding or garbage_finding(garbage, device)):
            rate = size / len(tensors) * self._gained / (step - self._began + 1)
            self.finding = replace(finding, bytes_per_step=rate, bytes_so_far=size, began_at=self._began - 1)
            self._is_told, self._higher_peak = False, self._count + (_HIGHER - 1) * len(tensors)
        return None

    def _released(self, finding: Finding, step: int) -> Finding:
        free = self._headroom(finding.device != "cpu")
        share = (
            f" That is {units.share(finding.bytes_so_far, finding.bytes_so_far + free)} of the free memory."
            if free
            else ""
        )
        notes = (
            f"Each step leaves {units.size(finding.bytes_per_step)} on {finding.device}.",
            f"It rose to at least {units.size(finding.bytes_so_far)}, and was released by Python's collector.{share}",
        )
        return replace(finding, step=step, measured_at=step, notes=notes, is_released=True)


def _pinned(tensors: list[Tensor]) -> tuple[str, int]:
    """The device on which they alone own the most, and how much. A view of a live tensor pins nothing."""
    storages = Counter(storage for tensor in tensors for storage in storages_of(tensor))
    sizes: Counter[str] = Counter({"cpu": 0})
    for (identity, size, device), views in storages.items():
        sizes[device] += size * (torch_private.tensors_on_storage(identity) <= views)
    return max(sizes.items(), key=lambda item: (item[0] != "cpu" and item[1] > 0, item[1]))
